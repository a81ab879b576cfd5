import json
import os
import pty
import resource
import signal
import subprocess
import sys
import tempfile
import termios
import tracemalloc
from dataclasses import fields
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest

from madr_stream import MADRRegressor, load_model
from madr_stream._core.decimal_text import format_rows
from madr_stream.cli import COMMANDS, main
from madr_stream.cli.options import flag
from madr_stream.estimators.loading import ESTIMATORS, Estimator
from madr_stream.progress import ProgressBar
from tests.cli_helpers import NAMES, rows, write_csv, write_libsvm

PROGRAM = [sys.executable, "-m", "madr_stream"]
X, y = rows()


def contents():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


def test_train_gives_the_model_that_python_gives(cli):
    facts = cli("train data.h5 --json -C 2 --nu 0.3 --lambda1 -1e-2")
    expected = MADRRegressor(C=2, nu=0.3, lambda1=-0.01).fit("data.h5")
    assert np.array_equal(load_model("data.madr").coef_, expected.coef_)
    named = {"rows": 300, "features": 3, "solver": "dcd", "converged": True, "model": "data.madr"}
    assert facts.items() >= named.items() and facts["seconds"] > 0
    for name in ("objective", "duality_gap", "epsilon"):
        assert facts[name] == getattr(expected, f"{name}_")
    assert facts["passes"] == expected.n_passes_


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_each_model_has_its_options_and_defaults(cli, kind):
    cli(f"train data.h5 --model {kind} --coverage 0.8")
    assert load_model("data.madr").get_params() == ESTIMATORS[kind](coverage=0.8).get_params()
    words = cli("train --help").out.split()
    assert all(flag(each.name) in words for each in fields(ESTIMATORS[kind]) if each.metadata["command_line"])


@pytest.mark.parametrize("command", COMMANDS)
def test_help(cli, command):
    assert cli(f"{command} --help").out.startswith(f"usage: madr-stream {command}")
    assert command in cli("", code=2).out


def test_a_short_fit_says_by_how_much(cli):
    printed = cli("train data.h5 --tol 1e-15 --max-passes 1 --kernel rbf -C 100")
    assert "duality gap of" in printed.err and "NOT within" in printed.out


def test_reading_options(cli):
    write_csv("wide.csv", np.c_[y, X], np.arange(300) % 3, ["price", *NAMES, "w"])
    printed = cli("train wide.csv --target price --weights w --drop rooms")
    expected = MADRRegressor().fit(X[:, :2], y, np.arange(300) % 3).coef_
    assert load_model("wide.madr").coef_ == pytest.approx(expected) and "price" in printed.out
    for choice in ("--features age,rooms", "--features age --features rooms"):
        cli(f"train data.csv {choice}")
        assert list(load_model("data.madr").feature_names_in_) == ["age", "rooms"]
    write_libsvm("a.svm", X, y)
    assert cli("info a.svm --json --zero-based")["features"] == 4
    assert cli("info a.svm --json --n-features 9")["features"] == 9


def test_missing_rows_are_counted_and_stay_aligned(cli):
    write_csv("gaps.csv", np.where(np.arange(300)[:, None] == 4, np.nan, X), y)
    assert "--missing drop" in cli("train gaps.csv --missing error", code=1).err
    assert "1 row with missing" in cli("train gaps.csv --missing drop").out
    printed = cli("predict gaps.madr gaps.csv --missing drop")
    assert (
        printed.out.split().index("nan") == 4 and len(printed.out.split()) == 300 and "1 row" in printed.err
    )
    assert "in age" in printed.err.replace("'", "")
    assert "leaves out 1 row" in cli("convert gaps.csv -o gaps.h5 --missing drop").err
    for command in ("evaluate gaps.madr gaps.csv", "convert gaps.csv -o gaps.h5"):
        assert cli(f"{command} --missing drop --json").items() >= {"rows": 299, "dropped": 1}.items()


@pytest.mark.parametrize("interval", ["", "--interval"])
def test_predictions_read_back_exactly(cli, interval):
    cli("train data.h5 --coverage 0.9")
    model, command = load_model("data.madr"), f"predict data.madr data.h5 data.csv {interval}"
    expected = np.c_[model.predict(X), model.predict_interval(X)] if interval else model.predict(X)
    expected = np.concatenate([expected, expected])
    names = ["prediction", "lower", "upper"][: 3 if interval else 1]
    for suffix in ("txt", "csv", "npy", "h5"):
        assert cli(f"{command} -o out.{suffix}") == ("", "")
    assert cli(command).out == Path("out.txt").read_text()
    assert Path("out.csv").read_text().startswith(",".join(names) + "\n")
    with h5py.File("out.h5") as file:
        stored = np.squeeze([file[name] for name in names]).T
    for found in (
        np.loadtxt("out.txt"),
        np.loadtxt("out.csv", delimiter=",", skiprows=1),
        np.load("out.npy"),
        stored,
    ):
        assert np.array_equal(found, expected)


def test_numbers_are_written_as_repr_writes_them():
    random = np.random.default_rng(0)
    powers = np.r_[2.0 ** np.arange(-1074, 1024), 10.0 ** np.arange(-323, 309)]
    values = np.r_[
        random.integers(0, 2**64, 20_000, np.uint64).view(float),
        random.normal(size=20_000) * 10.0 ** random.integers(-8, 20, 20_000),
        random.integers(0, 10**5, 5000) / 1000,
        np.arange(1000, dtype=np.uint64).view(float),
        *(np.nextafter(powers, towards) for towards in (0, powers, np.inf)),
        [-0.0, np.inf, -np.inf, np.nan, np.finfo(float).max],
    ]
    assert bytes(format_rows(values[:, None], b",")).decode().split() == list(map(repr, values.tolist()))


def test_evaluate(cli):
    cli("train data.csv")
    model, scores = load_model("data.madr"), cli("evaluate data.madr data.csv --json")
    error = np.abs(y - model.predict(X))
    assert scores["rmse"] == pytest.approx(np.mean(error**2) ** 0.5)
    assert scores["mape"] == pytest.approx(np.mean(error / np.abs(y)))
    assert scores.items() >= model.evaluate(X, y).items()


def test_info_on_a_model_names_its_largest_coefficients(cli):
    write_csv("odd.csv", X * [1, 1, 100], y, ["a", "b\x1b[2J", "c", "t\u202e"])
    printed = cli("train odd.csv").out + cli("info odd.madr").out + cli("info odd.csv").out
    assert printed.replace("\n", "").isprintable() and "b\\x1b[2J" in printed and "certified" in printed
    largest = cli("info odd.madr --json --top 2")["coefficients"]
    assert [each["column"] for each in largest] == ["b\x1b[2J", "a"]
    assert [each["coefficient"] for each in largest] == pytest.approx([-5, 1], rel=0.05)
    for first in (0, 1):
        write_libsvm("a.svm", X, y, first)
        cli("train a.svm")
        assert cli("info a.madr --json")["coefficients"][0]["column"] == 1 + first
    cli("train data.h5 --kernel rbf --gamma scale --n-components 20 --solver asgd")
    assert "rbf kernel on 20 landmarks" in cli("info data.madr").out


def test_convert_keeps_rows_and_names(cli):
    cli("convert data.csv -o fast.h5")
    facts = cli("info fast.h5 --json")
    assert (facts["rows"], facts["feature_names"], facts["convert_helps"]) == (300, NAMES, False)
    with h5py.File("fast.h5") as file:
        assert np.array_equal(file["X"], X) and np.array_equal(file["y"], y)
    np.save("X.npy", X)
    assert "--target" in cli("convert X.npy -o bare.h5").err and "--target" in cli("info X.npy").out


def test_demo_scores_well_and_cleans_up(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before, words = contents(), cli("demo --rows 30000").out.split()
    assert float(words[words.index("rmse") + 1]) == pytest.approx(0.5, abs=0.03)
    assert contents() == before


@pytest.mark.parametrize(
    "command, code, words",
    [
        ("trian data.h5", 2, "invalid choice"),
        ("train", 2, "DATA"),
        ("train data.h5 --nu 2", 2, "--nu: must be"),
        ("train data.h5 --memory lots", 2, "512MB"),
        ("train data.h5 --memory 1MB", 1, "16MB"),
        ("train data.h5 --lambda1 -9", 2, "lambda1"),
        ("train data.h5 --model tsvr --nu 0.5", 2, "tsvr has no option --nu"),
        ("train absent.h5", 1, "absent.h5: No such file"),
        ("train data.csv --target cost", 1, "cost"),
        ("train data.h5 -o data.csv", 2, "not a model"),
        ("train data.h5 -o link.h5", 2, "replace the input"),
        ("train data.h5 -o absent/m.madr", 1, "cannot write"),
        ("train data.h5 -o .", 1, "folder"),
        ("train data.h5 --plot absent/gap.png", 1, "cannot write"),
        ("train data.h5 --plot gap.txt", 2, ".png"),
        ("train data.h5 --plot m.png -o m.png", 2, "both"),
        ("train data.h5 --plot gap.png --solver asgd", 2, "asgd"),
        ("predict data.h5 m.madr", 1, "not a madr-stream model"),
        ("predict m.madr data.h5 -o m.madr", 2, "replace the input"),
        ("predict m.madr data.csv -o data.csv", 2, "replace the input"),
        ("predict m.madr X.npy --target y.npy -o y.npy", 2, "replace the input"),
        ("predict m.madr data.h5 -o out.feather", 2, ".csv"),
        ("predict m.madr bad.npy -o data.csv", 1, "row 299"),
        ("evaluate m.madr bad.npy --target y.npy --plot fit.png", 1, "row 299"),
        ("evaluate m.madr X.npy", 1, "--target"),
        ("convert data.h5 -o link.h5", 2, "replace the input"),
        ("convert data.h5 -o data.csv", 2, ".h5"),
        ("export m.madr -o m.madr", 2, "replace the input"),
    ],
)
def test_a_mistake_gets_one_line_and_costs_nothing(cli, monkeypatch, command, code, words):
    MADRRegressor().fit(X, y).save("m.madr")
    os.symlink("data.h5", "link.h5")
    for name, array in {"X": X, "y": y, "bad": np.r_[X[1:], X[:1] * np.nan]}.items():
        np.save(name, array)
    monkeypatch.setattr(Estimator, "_fit_dataset", lambda *_: pytest.fail("training began"))
    before, printed = contents(), cli(command, code=code)
    assert words in printed.err and printed.err.count("\n") == 1 and not printed.out
    assert contents() == before


@pytest.mark.parametrize("name", ["out.h5", "out.npy", "out.csv"])
def test_a_failed_write_leaves_the_old_predictions(cli, name):
    cli("train data.h5")
    cli(f"predict data.madr data.h5 -o {name}")
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        printed = cli(f"predict data.madr data.h5 --interval -o {name}", code=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "too large" in printed.err and contents() == before


@pytest.mark.parametrize("name", ["out.h5", "out.npy", "out.csv"])
def test_predictions_are_not_held_in_memory(cli, name):
    cli("train data.h5")
    np.save("many.npy", np.ones((1_000_000, 3), np.float32))
    tracemalloc.start()
    try:
        cli(f"predict data.madr many.npy --interval --memory 16MB -o {name}")
        assert tracemalloc.get_traced_memory()[1] < 16e6 < os.path.getsize(name)
    finally:
        tracemalloc.stop()
        os.remove(name)


def test_a_closed_pipe_is_quiet(cli):
    cli("train data.h5")
    np.save("many.npy", rows(50_000)[0])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*PROGRAM, "predict", "data.madr", "many.npy"], **pipes) as process:
        float(process.stdout.readline())
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_model_is_saved_though_nobody_reads_the_report_or_the_warnings(cli):
    os.mkdir("parts"), os.rename("data.csv", "parts/data.csv"), Path("parts/notes").write_text("left out")
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed:
        command, environment = (
            [*PROGRAM, "tune", "parts", "--grid=C=1,2"],
            os.environ | {"PYTHONUNBUFFERED": "1"},
        )
        subprocess.run(command, stdout=closed, stderr=closed, env=environment, check=True)
    assert cli("info parts.madr --json")["rows"] == 300


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_terminal_shows_progress_and_a_signal_stops_cleanly(cli, number):
    before, (ours, theirs) = contents(), pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    endless = ["train", "data.h5", "--solver=asgd", "--max-passes=1000000000"]
    heed = lambda: signal.signal(number, signal.SIG_DFL)  # noqa: E731  (a background job ignores SIGINT)
    with subprocess.Popen([*PROGRAM, *endless], stderr=theirs, preexec_fn=heed) as process:
        os.close(theirs)
        try:
            shown = b""
            while b"passes" not in shown:
                shown += os.read(ours, 4096)
            process.send_signal(number)
            assert process.wait(20) == 128 + number
        finally:
            process.kill()
            os.close(ours)
    assert b"300 rows" in shown and contents() == before


def test_ctrl_c_during_start_up_is_quiet(cli):
    script = """
import signal, sys
from madr_stream.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, about: about[:1] == ("numpy",) and signal.raise_signal(signal.SIGINT))
sys.exit(main())
"""
    done = subprocess.run([sys.executable, "-c", script, "train", "data.h5"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "madr-stream: stopped: interrupted\n")


@pytest.mark.parametrize(
    ("words", "unused"),
    [
        ("train data.h5", {"scipy.sparse", "pyarrow"}),
        ("predict data.madr data.h5", {"scipy", "madr_stream.estimators.base"}),
        ("evaluate data.madr data.h5", {"scipy", "madr_stream.estimators.base"}),
    ],
)
def test_a_command_loads_only_what_it_needs(cli, words, unused):
    cli("train data.h5")
    script = "import sys, madr_stream.cli; assert not madr_stream.cli.main(); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, *words.split()], capture_output=True, text=True)
    assert "h5py" in done.stdout.split() and not unused.intersection(done.stdout.split())


def test_the_bar_fills_once_a_pass(capsys):
    with ProgressBar() as bar:
        bar.begin(1000)
        bar.rows_done(2500)
        bar.pass_done(2, 0.0123)
    last = capsys.readouterr().err.split("\r")[-1]
    assert " 50%" in last and "passes 2, gap 1.2e-02" in last


@pytest.mark.parametrize(
    "options", ["--epsilon 0.1", "-C 0", "--model tsvr", "--model tpisvr", "--model pinsvr"]
)
def test_json_is_plain_for_every_model(options, tmp_path, capsys):
    data = tmp_path / "data.svm"
    data.write_text("".join(f"{row % 7} 1:{row % 5} 2:{row % 3}\n" for row in range(50)))
    assert main(["train", str(data), "-o", str(tmp_path / "m.madr"), "--json", *options.split()]) == 0
    assert json.loads(capsys.readouterr().out)["converged"] is True


@pytest.mark.filterwarnings("ignore:serializing objects")
def test_the_program_reads_all_that_pandas_writes_without_importing_it(cli):
    n, times = 120, pd.date_range("2024-01-01 00:00:00.000000001", periods=120, freq="17h")
    frame = pd.DataFrame(
        {
            "nanoseconds": times,
            "zoned": times.tz_localize("UTC").tz_convert("Europe/Oslo"),
            "wait": times - times[0],
            "period": times.to_period("M"),
            "level": pd.Categorical(["a", "b", None] * 40),
            "count": pd.array([1, None, 3] * 40, "Int64"),
            "flag": pd.array([True, False, None] * 40, "boolean"),
            "y": np.cos(np.arange(n)),
        },
        pd.Index(np.arange(n) * 3, name="id"),
    )
    os.mkdir("all")
    frame.to_parquet("all/a.parquet"), frame.to_feather("all/b.feather"), frame.to_csv("t.csv", index=False)
    frame[["y"]].assign(x=np.arange(n)).to_hdf("t.h5", key="t", format="table")
    commands = [
        "train all --time zoned --holdout 0.2 -o all.madr",
        "predict all.madr all --keep nanoseconds,zoned,level,count -o {}.csv",
        "predict all.madr all --keep nanoseconds,period,wait -o {}.parquet",
        "train t.csv --drop wait -o t.madr",
        "predict t.madr t.csv -o {}.txt",
        "convert t.h5 -o {}.h5",
        "export all.madr -o {}.sql",
    ]
    script = """
import sys
from madr_stream.cli import main
for command in sys.argv[1:]:
    sys.argv[1:] = command.split()
    assert main() == 0 and "pandas" not in sys.modules, command
"""
    subprocess.run([sys.executable, "-c", script, *(each.format("without") for each in commands)], check=True)
    for command in commands:
        cli(command.format("with"))
    pd.testing.assert_frame_equal(pd.read_parquet("without.parquet"), pd.read_parquet("with.parquet"))
    for suffix in (".csv", ".txt", ".h5", ".sql"):
        assert Path(f"without{suffix}").read_bytes() == Path(f"with{suffix}").read_bytes(), suffix
