"""Fits on a real cluster of two worker processes give what one machine gives."""

import json
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import CancelledError
from functools import partial
from itertools import pairwise

import dask.array as da
import dask.dataframe as dd
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from distributed import Client, LocalCluster

from madr_stream import (
    PINSVR,
    TPISVR,
    DataError,
    MADRRegressor,
    MADRRegressorCV,
    TwinSVR,
    WildValueWarning,
    open_dataset,
)
from madr_stream.cli import main
from madr_stream.cluster import open_shards
from madr_stream.passes.cluster import dataset as cluster_dataset
from madr_stream.passes.cluster import holding, relay
from madr_stream.passes.cluster.opening import _deal
from madr_stream.passes.cluster.versions import require_unchanged, versions
from madr_stream.progress import Monitor
from tests.automatic.test_choice import linear
from tests.automatic.test_copies import repeated
from tests.automatic.test_near_copies import measured, subjects
from tests.cli_helpers import write_csv, write_libsvm
from tests.data.test_table_parts import CODES, write_parts
from tests.table_helpers import fitted, shops

CUTS = (0, 0.05, 0.05, 0.3, 1)  # unequal, and one is empty


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 100}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def tall(n_rows=30_000, n_features=8):
    random = np.random.default_rng(0)
    X = random.normal(size=(n_rows, n_features))
    return by_target(X, X @ random.normal(size=n_features) + np.sin(X[:, 0]) + random.standard_t(4, n_rows))


def wide(n_rows=1500, n_features=6000):
    random = np.random.default_rng(0)
    columns = (n_features ** random.random(20 * n_rows)).astype(int) - 1
    X = sp.csr_array(
        (0.5 + random.random(len(columns)), (np.arange(len(columns)) // 20, columns)), (n_rows, n_features)
    )
    return by_target(X, X @ random.normal(size=n_features) + random.normal(size=n_rows))


def by_target(X, y):
    order = np.argsort(y)
    return X[order], y[order]


def write(path, X, y, weights=None, **options):
    with h5py.File(path, "w") as file:
        file["y"] = y
        if weights is not None:
            file["sample_weight"] = weights
        if sp.issparse(X):
            file.create_group("X").attrs.update({"shape": X.shape, "encoding-type": "csr_matrix"})
            file["X/data"], file["X/indices"], file["X/indptr"] = X.data, X.indices, X.indptr
        else:
            file.create_dataset("X", data=X, **options)
    return str(path)


def shards(folder, X, y, cuts=CUTS):
    runs = [slice(int(start * len(y)), int(stop * len(y))) for start, stop in pairwise(cuts)]
    return [write(folder / f"{number}.h5", X[run], y[run]) for number, run in enumerate(runs)]


def assert_same_fit(found, expected):
    assert found.converged_ and expected.converged_
    assert found.objective_ == pytest.approx(expected.objective_, rel=2 * found.tol)
    assert found.objective_ * (1 - found.duality_gap_) <= expected.objective_ * (1 + 1e-12)


def check_fit(client, make, data):
    found = make().fit(data, client=client)
    assert_same_fit(found, make().fit(data))
    return found


@pytest.mark.parametrize(
    "rows, make",
    [
        (tall, MADRRegressor),
        (tall, partial(MADRRegressor, lambda1=0, lambda2=0, tol=1e-6)),
        (tall, partial(MADRRegressor, kernel="rbf", n_components=50)),
        (partial(tall, 200), partial(MADRRegressor, kernel="rbf")),
        (tall, TwinSVR),
        (tall, TPISVR),
        (partial(tall, 3000), PINSVR),
        (wide, MADRRegressor),
        (wide, partial(MADRRegressor, lambda1=0, lambda2=0, epsilon=0.1)),
        (wide, partial(PINSVR, tol=1e-3)),
    ],
)
def test_unequal_shards_sorted_by_target(client, tmp_path, rows, make):
    check_fit(client, make, shards(tmp_path, *rows()))


def test_shards_start_from_the_ridge_regression_that_chose_the_strength(client, tmp_path):
    paths = shards(tmp_path, *wide(6000))
    chosen = MADRRegressor().fit(paths, client=client)
    given = MADRRegressor(C=chosen.C_, lambda1=chosen.lambda1_, lambda2=chosen.lambda2_).fit(
        paths, client=client
    )
    assert_same_fit(chosen, given)
    assert chosen.n_passes_ < given.n_passes_


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_one_file_is_split_by_rows(client, tmp_path, options):
    X, y = tall()
    path = write(tmp_path / "all.h5", X, y, np.arange(len(y)) > 0.6 * len(y), **options)
    with open_shards(client, path) as dataset:
        assert [source.n_rows for source in dataset.sources] == [len(y) // 2] * dataset.n_shards
        assert_same_fit(MADRRegressor().fit(dataset), MADRRegressor().fit(path))


def test_libsvm_shards_agree_on_width_and_base(client, tmp_path):
    X, y = tall(900, 5)
    X[:300, 0] = X[300:, 4] = 0
    paths = [tmp_path / name for name in "abc"]
    for path, run in zip(paths, (slice(300), slice(0), slice(300, None)), strict=True):
        write_libsvm(path, X[run], y[run], first=0)
    model = check_fit(client, MADRRegressor, paths)
    assert model.model_.schema == open_dataset(paths).schema
    np.testing.assert_allclose(model.predict(paths, client=client), model.predict(X))
    write_libsvm(paths[1], np.ones((1, 7)), y[:1], first=0)
    with pytest.warns(UserWarning, match="2 features that training never saw"):
        model.predict(paths, client=client)


def test_tables_share_the_first_one_s_target(client, tmp_path):
    X, y = tall(900, 3)
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    write_csv(paths[0], X[:400], y[:400], "abcy")
    write_csv(paths[1], np.c_[y, X[:, :0:-1]][400:], X[400:, 0], "ycba")
    assert_same_fit(MADRRegressor().fit(paths, client=client), MADRRegressor().fit(X, y))


def test_a_shard_that_looks_like_numbers_keeps_its_levels(client, tmp_path):
    whole, parts = write_parts(tmp_path, CODES["numbers"])
    assert_same_fit(MADRRegressor().fit(parts, client=client), MADRRegressor().fit(whole))


def test_near_copies_are_found_across_shards(client, tmp_path):
    X, y = measured(*subjects(100), 4)
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for path, rows in zip(paths, (slice(200), slice(200, None)), strict=True):
        write_csv(path, X[rows], y[rows], "abcdy")
    model = MADRRegressor(kernel="rbf", n_components=150, random_state=0)
    assert model.fit(paths, client=client).lambda1_ == pytest.approx(model.fit(paths).lambda1_, rel=0.1)


def test_empty_rows_and_parts(client, tmp_path):
    X, y = tall(40, 2)
    lines = ["a,b,y", *(",".join(map(str, row)) for row in np.c_[X, y])]
    paths = [tmp_path / name for name in ("0.csv", "1.csv", "2.csv", "3.csv")]
    for path, text in zip(paths, ([], [*lines[:10], ",,", *lines[10:]], [], lines[:1]), strict=True):
        path.write_text("\n".join(text))
    with open_shards(client, paths) as remote, open_dataset(paths) as local:
        assert (remote.n_rows, remote.n_skipped, remote.n_shards) == (40, 1, 2)
        assert_same_fit(model := MADRRegressor().fit(remote), MADRRegressor().fit(X, y))
        for dataset in (remote, local):
            np.testing.assert_allclose(model.predict(dataset), np.insert(model.predict(X), 9, np.nan))


def test_dropped_rows_are_blamed_on_their_columns(client, tmp_path):
    X, y = tall(400, 3)
    table = pd.DataFrame(np.c_[X, y], columns=list("abcy"))
    table.loc[[1, 2, 399], "b"] = table.loc[398, "y"] = np.nan
    table.to_parquet(path := tmp_path / "rows.parquet")
    with open_shards(client, path, missing="drop") as dataset:
        MADRRegressor().fit(dataset)
        assert (dataset.n_dropped, dataset.blame()) == (4, ", in 'b' (3), the target (1)")
    with pytest.raises(ValueError, match="--sep has no effect"):
        open_shards(client, path, sep=";")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a path that differs between processes")
def test_partitions_that_only_the_workers_see(client, tmp_path):
    X, y = tall(400, 2)
    years, paths = np.repeat([2020, 2021], 200), []
    for year, worker in zip((2020, 2021), client.nthreads(), strict=True):
        (folder := tmp_path / str(year) / f"year={year}").mkdir(parents=True)
        pd.DataFrame(np.c_[X, y][years == year], columns=list("aby")).to_parquet(folder / "0.parquet")
        client.run(os.chdir, folder.parent, workers=[worker])
        paths.append(f"/proc/self/cwd/year={year}/0.parquet")
    model = MADRRegressor().fit(paths, client=client)
    assert model.feature_names_in_.tolist() == ["a", "b", "year"]
    assert_same_fit(model, MADRRegressor().fit(np.c_[X, years], y))
    np.testing.assert_allclose(model.predict(paths, client=client), model.predict(np.c_[X, years]))


def test_a_target_file_runs_through_the_shards(client, tmp_path):
    X, y = tall(900)
    for name, array in {"a": X[:100], "b": X[100:], "y": y}.items():
        np.save(tmp_path / name, array)
    with open_dataset([tmp_path / "a.npy", tmp_path / "b.npy"], target=tmp_path / "y.npy") as dataset:
        assert check_fit(client, MADRRegressor, dataset).model_.schema == dataset.schema


@pytest.mark.parametrize("memory", ["1GB", "16MB"])
def test_dask_arrays(client, memory):
    X, y = tall(60_000, 16)
    weights = np.linspace(0, 2, len(y))
    blocks = da.from_array(X, ((100, 0, 29_900, 30_000), 8)), da.from_array(y, 7000), weights
    model, expected = MADRRegressor(C=1, memory=memory), MADRRegressor(C=1).fit(X, y, weights)
    assert_same_fit(model.fit(*blocks, client=client), expected)
    np.testing.assert_allclose(model.predict(blocks[0], client=client), model.predict(X))
    assert_same_fit(model.fit(*blocks), expected)


def test_dask_frames_are_matched_by_name(client):
    X, y = tall(900, 3)
    table = pd.DataFrame(np.c_[X, y], columns=list("abcy"))
    frame = dd.from_pandas(table, 3)
    model = MADRRegressor().fit(frame[list("abc")], frame.y, client=client)
    assert_same_fit(model, MADRRegressor().fit(X, y))
    np.testing.assert_allclose(model.predict(frame[list("ycab")], client=client), model.predict(X))
    table.loc[700, "b"] = np.nan
    with open_shards(client, dd.from_pandas(table, 3), target="y", missing="drop") as dataset:
        assert_same_fit(
            MADRRegressor().fit(dataset), MADRRegressor().fit(np.delete(X, 700, 0), np.delete(y, 700))
        )
        np.testing.assert_allclose(model.predict(dataset), np.where(table.b.isna(), np.nan, model.predict(X)))


def test_rows_that_dask_sorts_keep_their_targets(client):
    X, y = tall(900, 3)
    frame = dd.from_pandas(pd.DataFrame(np.c_[X, y], columns=list("abcy")).assign(k=np.arange(900) % 5), 4)
    frame = frame.sort_values("k", shuffle_method="disk")
    model = MADRRegressor(C=1).fit(frame[list("abc")], frame.y, client=client)
    assert_same_fit(model, MADRRegressor(C=1).fit(X, y))


def test_a_masked_target_is_missing(client):
    X, y = tall(900, 3)
    with pytest.raises(DataError, match=r"row 700 .*target y is NaN.*open_shards\(client, X, target=y"):
        MADRRegressor().fit(
            da.from_array(X, 300), np.ma.masked_array(y, np.arange(900) == 700), client=client
        )


def test_coverage_prediction_and_scores(client, tmp_path):
    X, y = tall()
    paths = shards(tmp_path, X, y)
    model = check_fit(client, partial(MADRRegressor, coverage=0.9), paths)
    np.testing.assert_allclose(model.predict_interval(paths, client=client), model.predict_interval(X))
    scores = model.evaluate(paths, client=client)
    assert scores == pytest.approx(model.evaluate(X, y))
    assert scores["coverage"] == pytest.approx(0.9, abs=0.02)
    assert model.leave_one_out(paths, client=client) == pytest.approx(model.leave_one_out(X, y))


@pytest.mark.parametrize("rows", [tall, wide])
def test_search(client, tmp_path, rows):
    paths = shards(tmp_path, *rows())
    search = partial(MADRRegressorCV, {"C": [0.01, 0.1]}, cv=2)
    found, expected = (search().fit(paths, client=each).cv_results_ for each in (client, None))
    np.testing.assert_allclose(found["mean_test_score"], expected["mean_test_score"], atol=1e-3)


def test_commands(client, cli):
    remote = "--scheduler", client.scheduler.address
    with h5py.File("data.h5", "r+") as file:
        file["X"][[3, 250], 1] = np.nan
    for command in (
        "tune data.h5 --grid C=1,2",
        "train data.h5",
        "evaluate data.madr data.h5 --plot fit.svg",
    ):
        found, expected = (cli(f"{command} --missing drop --json", *more) for more in (remote, ()))
        for name in {"rows", "dropped", "objective", "rmse"} & set(expected):
            assert found[name] == pytest.approx(expected[name], rel=2e-4)
    predict = "predict data.madr data.h5 --missing drop --interval"
    assert cli(predict, *remote) == cli(predict)
    assert 'solver="asgd"' in cli("train data.h5 --solver asgd", *remote, code=2).err
    assert "standard input" in cli("train -", *remote, code=1).err


def test_errors_name_the_same_place(client, tmp_path):
    X, y = tall(1000)
    bad, good = X.copy(), write(tmp_path / "good.h5", X[:10], y[:10])
    bad[900, 2] = np.inf
    (tmp_path / "text").write_text("1 1:2\n2 1:x\n")
    for paths in (
        [good, write(tmp_path / "value.h5", bad, y)],
        [good, write(tmp_path / "target.h5", X, bad[:, 2])],
        [good, write(tmp_path / "narrow.h5", X[:, :3], y)],
        write(tmp_path / "weightless.h5", X, y, 0 * y),
        write(tmp_path / "empty.h5", X[:0], y[:0]),
        [good, tmp_path / "absent.h5"],
        tmp_path / "text",
    ):
        errors = []
        for each in (client, None):
            with pytest.raises((DataError, FileNotFoundError)) as caught:
                MADRRegressor().fit(paths, client=each)
            errors.append((caught.type, str(caught.value)))
        assert errors[0] == errors[1]
    with pytest.raises(DataError, match=r"X, row 900 \(counting from 0\), column 2"):
        MADRRegressor().fit(da.from_array(bad, (400, -1)), y, client=client)
    with pytest.raises(DataError, match="Dask array or paths"):
        MADRRegressor().fit(X, y, client=client)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a path that differs between processes")
def test_files_on_the_workers_own_disks(client, tmp_path):
    X, y = tall(2000)
    for number, worker in enumerate(client.nthreads()):
        (folder := tmp_path / str(number)).mkdir()
        for name in (f"{number}.h5", "same.h5"):
            write(folder / name, X[number::2], y[number::2])
        client.run(os.chdir, folder, workers=[worker])
    found = MADRRegressor().fit(["/proc/self/cwd/0.h5", "/proc/self/cwd/1.h5"], client=client)
    assert_same_fit(found, MADRRegressor().fit(X, y))
    with pytest.raises(DataError, match="differs from worker to worker"):
        MADRRegressor().fit("/proc/self/cwd/same.h5", client=client)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a path that differs between processes")
def test_an_idle_worker_leaves_another_s_files_alone(client, tmp_path):
    home, idle = client.nthreads()
    client.run(os.chdir, tmp_path, workers=[home])
    client.run(os.chdir, tmp_path.parent, workers=[idle])
    (tmp_path / "private").write_text("rows")

    def read_slowly(path):
        time.sleep(0.1)  # tasks queue, and Dask lets the idle worker steal them
        with open(path) as file:
            return file.read()

    futures = [cluster_dataset.submit(client, home, read_slowly, "/proc/self/cwd/private") for _ in range(15)]
    assert client.gather(futures) == ["rows"] * 15
    with pytest.raises(FileNotFoundError):
        cluster_dataset.submit(client, home, read_slowly, "/proc/self/cwd/absent").result()


def test_copies_of_a_file_are_told_from_changes(tmp_path):
    (tmp_path / "rows").write_bytes(bytes(50_000))
    ((path, now),) = versions([str(tmp_path / "rows")]).items()
    copy = now._replace(host="other", inode=now.inode + 1)
    later = copy._replace(modified_ns=now.modified_ns + 1)
    for known in ({now, later}, {copy}):
        require_unchanged({path: known})
    for known in ({later}, {copy._replace(checksum=0)}, {copy, copy._replace(host=now.host)}):
        with pytest.raises(DataError, match="has changed"):
            require_unchanged({path: known})


def test_replies_grow_no_faster_than_the_root_of_the_rows(client, tmp_path, monkeypatch):
    sizes, gather = [], cluster_dataset.gather

    def counted(*arguments):
        replies = gather(*arguments)
        sizes[-1] += len(pickle.dumps(replies))
        return replies

    monkeypatch.setattr(cluster_dataset, "gather", counted)
    monkeypatch.setattr(cluster_dataset, "LONGEST_UNSCHEDULED", 0)
    for n_rows in (25_000, 400_000):
        sizes.append(0)
        assert MADRRegressor(tol=1e-7).fit(shards(tmp_path, *tall(n_rows)), client=client).converged_
    assert 0 < sizes[1] <= 4 * sizes[0]


def test_dealing_covers_each_file_once_and_evenly():
    random = np.random.default_rng(0)
    for _ in range(200):
        workers = list("abcdefg"[: random.integers(1, 8)])
        sizes = (random.pareto(1, random.integers(1, 12)) * 100).astype(int).tolist()
        runs = _deal([(size, workers) for size in sizes], workers)
        for number in range(len(sizes)):
            ends = [end for file, fractions, _ in runs if file == number for end in fractions]
            assert ends[0] == 0 and ends[-1] == 1 and ends[1:-1:2] == ends[2::2]
        for worker in workers:
            load = sum(sizes[file] * (stop - start) for file, (start, stop), by in runs if by == worker)
            assert load <= 2 * sum(sizes) / len(workers)
    assert _deal([(9, ["a"]), (1, ["b"])], "ab") == [(0, (0, 1), "a"), (1, (0, 1), "b")]


def test_without_dask(cli):
    script = (
        "import sys; sys.modules.update(dask=None, distributed=None); from madr_stream.cli import main;"
        "print([main(['train', 'data.h5', *more]) for more in ([], ['--scheduler', 'unused'])])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert json.loads(done.stdout.splitlines()[-1]) == [0, 1]
    assert "pip install 'dask[" in done.stderr


def fitted_by(route, client, paths, monkeypatch):
    """The coefficients, and for each round that was relayed, whether all shards replied."""
    outcomes = []

    def relayed(client, direct, *arguments):
        replies = relay.relayed(client, direct and route != "by the scheduler", *arguments)
        outcomes.append(replies is not None)
        return None if route == "lost" else replies

    monkeypatch.setattr(cluster_dataset, "relayed", relayed)
    monkeypatch.setattr(cluster_dataset, "LONGEST_UNSCHEDULED", 0 if route == "tasks" else np.inf)
    monkeypatch.setattr(relay, "PATIENCE", 1e-3 if route == "late" else 60)
    return MADRRegressor(tol=1e-2).fit(paths, client=client).coef_, outcomes


@pytest.mark.parametrize("route", ["direct", "by the scheduler", "lost", "late"])
def test_the_model_is_the_same_however_its_rounds_travel(client, tmp_path, monkeypatch, route):
    """A sweep changes its shard's duals, so a round whose reply is lost must not be made twice."""
    paths = shards(tmp_path, *wide())
    expected, none = fitted_by("tasks", client, paths, monkeypatch)
    found, outcomes = fitted_by(route, client, paths, monkeypatch)
    assert not none and len(outcomes) > 10 and all(outcomes) == (route != "late")
    np.testing.assert_array_equal(found, expected)


class Spiller(Monitor):
    """Makes the workers spill all that they hold, after each pass."""

    def __init__(self, client):
        self.client = client

    def pass_done(self, passes, gap):
        def spill(dask_worker):
            while dask_worker.data.fast:
                dask_worker.data.evict()

        self.client.run(spill)


def held_shards(client):
    """Once they have had time to go."""
    deadline = time.monotonic() + 5
    while (count := sum(client.run(lambda: len(holding._held)).values())) and time.monotonic() < deadline:
        time.sleep(0.05)
    return count


@pytest.mark.parametrize("longest_unscheduled", [0, np.inf], ids=["tasks", "relayed"])
def test_a_spilled_shard_keeps_its_duals(client, tmp_path, monkeypatch, longest_unscheduled):
    monkeypatch.setattr(cluster_dataset, "LONGEST_UNSCHEDULED", longest_unscheduled)
    make = partial(MADRRegressor, C=0.3, tol=1e-2, max_passes=100)
    with open_shards(client, shards(tmp_path, *wide())) as dataset:
        found = make()._fit_dataset(dataset, Spiller(client))
        np.testing.assert_array_equal(found.coef_, make().fit(dataset).coef_)
        assert sum(client.run(lambda: len(holding._held)).values()) >= 2
    assert found.converged_ and not held_shards(client)


def test_a_shard_that_is_lost_again_and_again_is_named(client, tmp_path):
    def forget(dask_worker):
        for key, held in list(dask_worker.data.items()):
            if type(held).__name__ == "Shard":
                dask_worker.data[key] = pickle.loads(pickle.dumps(held))

    monitor = Monitor()
    monitor.pass_done = lambda *_: client.run(forget)
    with open_shards(client, shards(tmp_path, *wide())) as dataset, pytest.warns(UserWarning) as caught:
        MADRRegressor(C=0.3, max_passes=6)._fit_dataset(dataset, monitor)
    assert sum("keep losing their rows" in str(each.message) for each in caught) == 1


def test_a_lost_scheduler_is_an_error_of_one_line(client, tmp_path, monkeypatch, capsys):
    def lose(dataset, *_):
        dataset.client.close()
        raise CancelledError

    monkeypatch.setattr(cluster_dataset.ClusterDataset, "run", lose)
    paths = map(str, shards(tmp_path, *tall(200)))
    assert main(["train", *paths, "-o", f"{tmp_path}/m", "--scheduler", client.scheduler.address]) == 1
    assert "error: lost the scheduler at tcp://127.0.0.1" in capsys.readouterr().err


class Killer(Monitor):
    def __init__(self, pid, passes):
        self.pid, self.passes = pid, passes

    def pass_done(self, passes, gap):
        if self.pid and passes >= self.passes:
            os.kill(self.pid, signal.SIGKILL)
            self.pid = None


@pytest.mark.parametrize("rows, passes", [(tall, 1), (wide, 1), (wide, 8)])
def test_a_killed_worker_changes_nothing(client, tmp_path, rows, passes):
    client.wait_for_workers(2)
    paths, make = shards(tmp_path, *rows()), partial(MADRRegressor, tol=1e-5)
    with open_shards(client, paths) as dataset:
        assert dataset.n_shards == 2
        killer = Killer(min(client.run(os.getpid).values()), passes)
        found = make()._fit_dataset(dataset, killer)
    assert killer.pid is None
    assert_same_fit(found, make().fit(paths))


def test_a_lost_shard_is_not_read_from_a_replaced_file(client, tmp_path):
    client.wait_for_workers(2)
    X, y = tall(2000)
    path, model = write(tmp_path / "rows.h5", X, y), MADRRegressor().fit(X, y)
    with open_shards(client, path) as dataset:
        os.replace(write(tmp_path / "new.h5", X, np.where(np.arange(2000) == 7, 0, y)), path)
        os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
        for use in (partial(model._fit_dataset, monitor=Monitor()), model.predict):
            with pytest.raises(DataError, match="rows.h5 has changed since it was opened"):
                use(dataset)


def test_replies_merge_on_the_workers(client, tmp_path, monkeypatch):
    """As on a large cluster. This adds a worker, so it comes last."""
    monkeypatch.setattr(cluster_dataset, "MERGED_AT_ONCE", 2)
    monkeypatch.setattr(cluster_dataset, "LARGEST_REPEATED", 0)
    client.cluster.scale(3)
    client.wait_for_workers(3)
    check_fit(client, partial(MADRRegressor, kernel="rbf", n_components=20), shards(tmp_path, *tall()))
    check_fit(client, partial(MADRRegressor, tol=1e-1), paths := shards(tmp_path, *wide()))
    found, outcomes = fitted_by("direct", client, paths, monkeypatch)
    assert outcomes and all(outcomes)
    np.testing.assert_array_equal(found, fitted_by("tasks", client, paths, monkeypatch)[0])


@pytest.mark.parametrize("shape", [(600, 20), (600, 900)], ids=str)
def test_wild_rows_copies_and_the_strength_are_found_as_locally(client, shape, tmp_path):
    X, y = repeated(*linear(*shape, 1)[:2], 2)
    y[700] = -999
    with pytest.warns(WildValueWarning, match=r"-999 in the target at .*\.h5"):
        found = MADRRegressor(coverage=0.9).fit(shards(tmp_path, X, y), client=client)
    with pytest.warns(WildValueWarning):
        expected = MADRRegressor(coverage=0.9).fit(X, y)
    assert (found.n_skipped_, found.C_) == (1, pytest.approx(expected.C_, rel=0.02))
    np.testing.assert_allclose(found.predict_interval(X), expected.predict_interval(X), atol=0.1)


@pytest.mark.parametrize("home", ["folder", "split file", "dask"])
def test_a_raw_table_gets_the_same_encoding(client, tmp_path, home):
    frame = shops(1100).sort_values("region", ignore_index=True)
    frame.loc[:4, "sales"] = np.nan
    source = tmp_path / ("t" if home == "folder" else "t.csv")
    if home == "folder":
        frame.to_parquet(source, partition_cols=["region"])
    else:
        frame.to_csv(source, index=False)
    source = dd.from_pandas(frame, 3) if home == "dask" else source
    parameters = {"C": 1.0, "tol": 1e-7}
    if home == "split file":
        parameters |= {"kernel": "rbf", "gamma": "scale", "n_components": 30}
    local = fitted(source, parameters)
    with open_shards(client, source, target="sales") as shards:
        model = MADRRegressor(**parameters).fit(shards)
        assert shards.filled["area"] == frame.area.isna().sum()
    assert model.model_.schema == local.model_.schema and model.n_skipped_ == 5
    np.testing.assert_allclose(model.predict(source, client=client), local.predict(frame), atol=0.02)
    if home == "folder":
        model.save(tmp_path / "m.madr")
        command = f"predict {tmp_path}/m.madr {source} --keep id -o {tmp_path}/out.parquet"
        assert main([*command.split(), "--scheduler", client.scheduler.address]) == 0
        assert pd.read_parquet(tmp_path / "out.parquet").id.tolist() == frame.id.tolist()


@pytest.mark.parametrize(
    "command", ["train -C 1 --time opened --log-target", "train -C 1", "tune --groups city --grid C=1 --cv 2"]
)
def test_held_out_rows_and_logarithms_are_as_here(client, cli, command):
    frame = shops(900)
    pd.concat([frame, frame[:100]]).to_parquet("t", partition_cols=["region"])
    words = f"{command} t --target sales --holdout 0.2 --tol 1e-7 --json"
    here, there = cli(words), cli(words, "--scheduler", client.scheduler.address)
    assert there["columns"] == here["columns"]
    assert there["holdout"] == pytest.approx(here["holdout"], rel=1e-3, abs=0.005)


@pytest.mark.parametrize("case", ["tall", "wide", "kernel", "table"])
def test_several_targets(client, case, tmp_path):
    X, y = wide(600, 3000) if case == "wide" else tall(3000, 4)
    Y = np.column_stack([y, 100 * y + 300 * np.cos(np.arange(len(y))), np.abs(y)])
    model = MADRRegressor(
        C=1, **{"kernel": "rbf", "gamma": 0.2, "n_components": 40} if case == "kernel" else {}
    )
    paths, options = [tmp_path / f"part{number}" for number in range(2)], {}
    for path, rows in zip(paths, np.array_split(np.arange(len(y)), 2), strict=True):
        if case == "table":
            frame = pd.DataFrame(np.c_[X, Y][rows], columns=list("pqrsabc")).assign(
                kind=np.resize(["u", "v"], len(rows))
            )
            frame.assign(b=frame.b.mask(frame.p > 2)).to_csv(path, index=False)
            options = {"target": "a,b,c"}
        else:
            write(path, X[rows], Y[rows])
    with open_dataset(paths, **options) as data:
        expected = model.fit(data).objective_
    with open_shards(client, paths, **options) as shards:
        assert model.fit(shards).converged_
    np.testing.assert_allclose(model.objective_, expected, rtol=2e-4)
    np.testing.assert_allclose(model.predict(paths, client=client), model.predict(paths))
    assert model.score(paths, client=client) == pytest.approx(model.score(paths))
    if case == "tall":
        model.fit(da.from_array(X, 1000), pd.DataFrame(Y, columns=list("abc")), client=client)
        np.testing.assert_allclose(model.objective_, expected, rtol=2e-4)
        assert model.target_names_.tolist() == list("abc")
