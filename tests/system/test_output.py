"""Outputs appear whole or not at all."""

import errno
import fcntl
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from madr_stream.system.output import atomic_output, open_output


def test_a_failure_leaves_the_previous_output(tmp_path):
    path = tmp_path / "out.npy"
    path.write_text("old")
    path.chmod(0o640)
    with pytest.raises(KeyboardInterrupt), atomic_output(path) as temporary:
        Path(temporary).write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old" and os.listdir(tmp_path) == ["out.npy"]
    with atomic_output(path) as temporary:
        assert temporary.endswith(".npy")
        Path(temporary).write_text("new")
    assert path.read_text() == "new" and path.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_never_replaced(tmp_path, link):
    (tmp_path / "data").write_text("rows")
    link(tmp_path / "data", tmp_path / "alias")
    for name in ("data", "alias"):
        with pytest.raises(ValueError, match="would replace the input"):
            atomic_output(tmp_path / name, ["-", tmp_path / "data"]).__enter__()


def test_what_a_killed_run_left_is_removed_and_a_live_run_is_left_alone(tmp_path):
    path = tmp_path / "out"
    script = (
        "import os, sys\nfrom madr_stream.system.output import atomic_output\n"
        "with atomic_output(sys.argv[1]) as name: open(name, 'w'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    assert len(os.listdir(tmp_path)) == 1 and not path.exists()
    with atomic_output(path) as first:
        Path(first).write_text("first")
        with atomic_output(path) as second:
            Path(second).write_text("second")
    assert path.read_text() == "first" and os.listdir(tmp_path) == ["out"]


def save(path, contents=b"new", **options):
    with open_output(path, **options) as file:
        file.write(contents)


def test_saves_from_four_processes_all_succeed_and_leave_nothing_behind(tmp_path):
    script = """
import sys
from madr_stream.system.output import open_output
sys.stdin.read()
for name in sys.argv[1:] * 150:
    with open_output(name) as file:
        file.write(sys.argv[1].encode())
"""
    *own, shared = names = [f"{'x' * 60}{ending}" for ending in "abcd_"]
    commands = ([sys.executable, "-c", script, name, shared] for name in own)
    processes = [subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE) for command in commands]
    for process in processes:
        process.stdin.close()
    assert [process.wait() for process in processes] == [0] * 4
    assert set(os.listdir(tmp_path)) == set(names) and (tmp_path / shared).read_text() in own
    assert [(tmp_path / name).read_text() for name in own] == own


@pytest.mark.parametrize(("module", "step"), [(tempfile, "mkdtemp"), (fcntl, "flock")])
def test_a_save_survives_another_that_comes_before_it_has_its_lock(tmp_path, monkeypatch, module, step):
    original = getattr(module, step)

    def interrupted(*arguments, **options):
        monkeypatch.undo()
        folder = original(**options) if step == "mkdtemp" else None
        save(tmp_path / "out", b"other")
        return folder or original(*arguments)

    monkeypatch.setattr(module, step, interrupted)
    save(tmp_path / "out")
    assert (tmp_path / "out").read_text() == "new" and os.listdir(tmp_path) == ["out"]


def test_without_locks_a_live_save_is_left_alone(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    with open_output(tmp_path / "out") as file:
        file.write(b"first")
        save(tmp_path / "out")
    assert (tmp_path / "out").read_text() == "first" and os.listdir(tmp_path) == ["out"]


def test_the_file_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "out", []
    monkeypatch.setattr(os, "fsync", lambda number: synced.append((os.fstat(number).st_ino, path.exists())))
    save(path)
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


@pytest.mark.parametrize("name", ["/dev/fd/{}", "link", *["/proc/self/fd/{}"] * (sys.platform == "linux")])
@pytest.mark.parametrize("mode", ["ab", "wb"])
def test_a_descriptor_is_written_from_its_position(tmp_path, monkeypatch, name, mode):
    monkeypatch.chdir(tmp_path)
    with open("log", mode, buffering=0) as log:
        os.symlink(f"/dev/fd/{log.fileno()}", "link")
        log.write(b"before ")
        save(name.format(log.fileno()))
        log.write(b" after")
        with pytest.raises(ValueError, match="would replace the input"):
            save(name.format(log.fileno()), inputs=["log"])
    assert Path("log").read_text() == "before new after"
