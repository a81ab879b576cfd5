"""Inputs and outputs at URLs, against servers on the loopback address."""

import os
import pickle
import tempfile
import traceback

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from madr_stream import MADRRegressor, load_model, open_dataset
from madr_stream.cli import main
from madr_stream.errors import DataError, ParameterError
from madr_stream.system import remote
from madr_stream.system.urls import located, redacted
from tests.cli_helpers import write_libsvm
from tests.data_helpers import read_all, write, write_zarr, zipped
from tests.servers import s3_server, web_server

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4000, 8))
Y = X @ np.arange(8) + RANDOM.normal(size=len(X))
TABLE = pd.DataFrame(X).add_prefix("c").assign(y=Y)
SECRETS = ("hunter2", "c2ln%2Fbm%3D", "c2ln/bm=")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write(folder / "d.h5", X=X, y=Y)
    write(folder / "large.h5", X=np.tile(X, (13, 1)), y=np.tile(Y, 13))
    TABLE.to_parquet(folder / "d.parquet")
    TABLE.assign(place=["a b", "c"] * 2000).to_parquet(folder / "parts", partition_cols="place")
    write_libsvm(folder / "d.svm", X, Y)
    zipped(write_zarr(folder / "d.zarr", {"chunks": (500, 8)}, X=X, y=Y, unused=X))
    write_zarr(folder / "old", {"zarr_format": 2, "chunks": (1500, 8)}, data=X, label=Y)
    np.save(folder / "X.npy", X), np.save(folder / "y.npy", Y)
    return folder


@pytest.fixture(scope="module")
def servers(folder):
    with s3_server() as s3, web_server(folder) as web:
        s3.fs.put(f"{folder}/", "data/", recursive=True)
        s3.url = "s3://data"
        yield {"s3": s3, "web": web}


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0)
    return scratch


@pytest.fixture(params=["s3", "web"])
def server(request, servers, scratch):
    server = servers[request.param]
    server.sent, server.fault = 0, lambda path: None
    return server


only_web = pytest.mark.parametrize("server", ["web"], indirect=True)


def size(path):
    files = [path] if path.is_file() else [each for each in path.rglob("*") if each.is_file()]
    return sum(file.stat().st_size for file in files if "unused" not in file.parts)


def signed(server, name):
    return f"{server.url.replace('://', '://me:hunter2@')}/{name}?id=1&sig=c2ln%2Fbm%3D"


def fitted(data):
    return MADRRegressor(C=1, random_state=0, memory="64MB").fit(data)


@pytest.mark.parametrize(
    "name", ["d.h5", "large.h5", "d.parquet", "d.svm", "d.zarr", "d.zarr.zip", "old", "parts"]
)
def test_a_url_gives_the_local_model_and_is_fetched_once(server, folder, scratch, name):
    model, local = fitted(f"{server.url}/{name}"), fitted(folder / name)
    assert_allclose(model.coef_, local.coef_, 1e-9)
    assert model.model_.schema == local.model_.schema
    assert 0.98 < server.sent / size(folder / name) < 1.2
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("pattern", ["parts/*/*.parquet", "parts/**/*.parquet", "parts/place=c*", "d.z*r"])
def test_patterns_match_as_on_a_disk(server, folder, pattern):
    with open_dataset(f"{server.url}/{pattern}") as found, open_dataset(folder / pattern) as local:
        assert found.schema == local.schema
        assert_array_equal(read_all(found)[0], read_all(local)[0])


def test_a_data_set_is_not_fetched_again_for_a_model(server, folder):
    model = fitted(open_dataset(folder / "d.parquet", drop="c0"))
    with open_dataset(f"{server.url}/d.parquet") as dataset:
        assert model.score(dataset) > 0.9
    assert server.sent < 1.2 * size(folder / "d.parquet")


def test_the_target_may_be_at_a_url_of_its_own(server):
    with open_dataset(f"{server.url}/X.npy", target=f"{server.url}/y.npy") as dataset:
        assert_array_equal(read_all(dataset)[1], Y)


@only_web
@pytest.mark.parametrize("option", ["--features", "--drop", "--memory", "--target y --target"])
@pytest.mark.parametrize("name", ["d.h5", "d.parquet"])
def test_a_misplaced_url_keeps_its_secrets(server, folder, capsys, name, option):
    assert main(["train", str(folder / name), *option.split(), signed(server, "X.npy") + ",hunter2"])
    message = capsys.readouterr().err
    assert "error" in message and not any(secret in message for secret in SECRETS)


def test_outputs_go_to_urls(server, cli):
    cli(f"train {server.url}/d.h5 -o {server.url}/m.madr")
    cli(f"predict {server.url}/m.madr {server.url}/d.h5 -o {server.url}/p.npy")
    assert cli(f"info {server.url}/m.madr --json")["rows"] == len(X)
    assert cli(f"convert {server.url}/d.svm -o {server.url}/c.h5 --json")["bytes"] > X.nbytes
    with (
        open_dataset(f"{server.url}/c.h5", format="hdf5") as rows,
        open_dataset(f"{server.url}/p.npy") as saved,
    ):
        assert_allclose(load_model(f"{server.url}/m.madr").predict(rows), read_all(saved)[0].ravel())
    assert "is not a model" in cli(f"train data.h5 -o {server.url}/d.svm", code=2).err
    assert "replace the input" in cli(f"convert {server.url}/c.h5 -o {server.url}/c.h5", code=2).err
    assert "on a disk" in cli(f"train data.h5 --checkpoint {server.url}/state", code=2).err


@pytest.mark.parametrize("name", ["large.h5", "d.svm", "d.zarr"])
def test_a_dropped_connection_is_retried(server, name):
    drops = iter(["drop"])
    server.fault = lambda path: next(drops, None) if path.endswith((".h5", ".svm", "X/c/3/0")) else None
    with open_dataset(f"{server.url}/{name}", memory="16MB") as dataset:
        assert_array_equal(read_all(dataset)[0][-len(X) :], X)
    assert next(drops, None) is None


@only_web
@pytest.mark.parametrize("name", ["d.svm", "d.zarr"])
@pytest.mark.parametrize("fault", ["drop", "unframed", 503, 403])
def test_a_failed_read_is_an_error_without_secrets(server, scratch, name, fault):
    server.fault = lambda path: fault if "d.svm" in path or "X/c/3/0" in path else None
    with pytest.raises(OSError, match=f"{server.url}/{name}") as caught:
        fitted(signed(server, name))
    assert caught.value.__context__ is None
    assert not any(secret in "".join(traceback.format_exception(caught.value)) for secret in SECRETS)
    assert not list(scratch.iterdir())


@only_web
@pytest.mark.parametrize("fault", ["whole", "no head", "unlisted"])
@pytest.mark.parametrize("name", ["large.h5", "old"])
def test_plain_servers_send_each_byte_once(server, folder, name, fault):
    server.fault = lambda path: fault if fault != "no head" or name != "old" else None
    with open_dataset(f"{server.url}/{name}", memory="16MB") as dataset:
        assert_array_equal(read_all(dataset)[0][-len(X) :], X)
    assert server.sent < 1.01 * size(folder / name)


@only_web
@pytest.mark.filterwarnings("ignore:Consolidated")
def test_an_unlisted_store_is_found_by_its_summary_but_not_sized_by_it(server, folder):
    root = zarr.open_group(write_zarr(folder / "grown.zarr", rows=X[:100], price=Y[:100]))
    zarr.consolidate_metadata(root.store)
    root["rows"].append(X[100:]), root["price"].append(Y[100:])
    server.fault = lambda path: "unlisted"
    assert open_dataset(f"{server.url}/grown.zarr").describe()["target"] == "price"
    assert open_dataset(f"{server.url}/grown.zarr").n_rows == len(X)


@only_web
def test_a_file_that_changes_between_ranges_is_refused(server, folder):
    times = iter(range(1, 99))
    server.fault = lambda path: os.utime(folder / "large.h5", (0, next(times)))
    with pytest.raises(DataError, match="has changed"):
        open_dataset(f"{server.url}/large.h5", memory="16MB")


@only_web
def test_links_out_of_a_download_are_refused(server, folder):
    with h5py.File(write(folder / "linked.h5", y=Y), "a") as file:
        file["X"] = h5py.ExternalLink(folder / "d.h5", "X")
    with pytest.raises(DataError, match="linked.h5 keeps its data in other files"):
        open_dataset(f"{server.url}/linked.h5")


@only_web
def test_secrets_reach_the_server_and_nothing_else(server, cli, folder, tmp_path):
    (folder / "bad.csv").write_text("a,b\n1,2\n3,4,5\n")
    data, target, model = (signed(server, name) for name in ("X.npy", "y.npy", "s.madr"))
    server.requests.clear()
    printed = [
        cli(f"train {data} --target {target} --checkpoint state --output={model}"),
        cli(f"train {signed(server, 'd.zarr')} --json"),
        cli(f"info {signed(server, 'parts')}"),
        cli(f"info {model}"),
        cli(f"convert {data} --target {target} -o c.h5"),
        cli(f"train {signed(server, 'bad.csv')}", code=1),
        cli(f"train {signed(server, 'absent.h5')}", code=1),
        cli(f"train {signed(server, 'd.h5')} --features Z", code=1),
        cli(f"train {signed(server, 'd.parquet')} --target {target}", code=1),
        cli(f"train {data} --target {signed(server, 'bad.csv')}", code=2),
        cli(f"export {model} -o {signed(server, 's.model')} --json"),
        cli(f"export {model} {data} -o m.sql", code=2),
        pickle.dumps(fitted(signed(server, "d.h5"))),
        *(
            file.read_bytes()
            for file in (
                folder / "s.madr",
                folder / "s.model",
                *tmp_path.glob("*.*"),
                *tmp_path.glob("state"),
            )
        ),
    ]
    assert f"{server.url}/bad.csv, line 3" in printed[5].err and f"{server.url}/d.h5 has no" in printed[7].err
    assert not [text for text in printed if any(secret in str(text) for secret in (*SECRETS, "scratch"))]
    assert not [each for each in server.requests if not (each[1].endswith("&sig=c2ln%2Fbm%3D") and each[2])]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://KEY:se%2Fcr+et@bucket/a.h5", "s3://bucket/a.h5"),
        ("https://token@host/a@b.h5?x=1#y", "https://host/a@b.h5"),
        ("http://[::1]:80/a@b.h5", "http://[::1]:80/a@b.h5"),
        ("ftp://me:p@ss@host/a.h5", "ftp://host/a.h5"),
        ("az://box/a?.h5?sv=1&sig=x/y", "az://box/a?.h5"),
        ("file:///tmp/a%20b.h5", "/tmp/a b.h5"),
        ("a:b/c?.h5", "a:b/c?.h5"),
    ],
)
def test_a_url_prints_without_its_secrets(url, shown):
    assert f"{located(url)}" == shown and repr(located(url)) == repr(shown)
    assert getattr(pickle.loads(pickle.dumps(located(url))), "full", url) == url


@pytest.mark.parametrize(
    "url", [" https://u:key@host/d.h5", "https://host/d.h5;sig=key", "https://host?x=a@key"]
)
def test_secrets_in_odd_places_are_left_out(url):
    assert "key" not in located(url) and located(url).full == url.strip()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("https://me:8642/key@host/d.h5", "password"),
        ("https://me:8642?key@host/d.h5", "password"),
        ("https://me:key@host/d.h5?sig=a@key", "password"),
        ("ftp://me@mail.org:8642/key@host/d.h5", "password"),
        ("s3://me:key/8642@bucket/d.h5", "password"),
        ("zip://a.csv::https://me:key@host/a.zip", "chain"),
        ("zip://b/a.csv::https://host/a.zip?key", "chain"),
        ("simplecache::s3://me:key@bucket/d.h5", "chain"),
    ],
)
def test_a_url_with_two_readings_is_refused_unshown(url, cause):
    with pytest.raises(ParameterError, match=cause) as caught:
        located(url)
    shown = f"{caught.value} {redacted(f'cannot open {url}.')}"
    assert "key" not in shown and "8642" not in shown


@only_web
def test_an_at_sign_after_a_port_is_read_once_escaped(server, folder, cli):
    write(folder / "a@b.h5", X=X, y=Y)
    server.requests.clear()
    assert "%40" in cli(f"info {server.url}/a@b.h5", code=2).err and not server.requests
    assert cli(f"info {server.url}/a%40b.h5 --json")["rows"] == len(X)


@pytest.mark.parametrize("server", ["s3"], indirect=True)
def test_workers_fetch_only_their_own_rows(server, folder):
    from distributed import Client

    with Client(
        processes=False, n_workers=2, host="127.0.0.1", protocol="tcp", dashboard_address=None
    ) as client:
        for name in ("d.zarr", "parts", "d.h5"):
            server.sent = 0
            model = MADRRegressor(C=1, tol=1e-8).fit(f"{server.url}/{name}", client=client)
            assert server.sent < 1.2 * size(folder / name)
            local = MADRRegressor(C=1, tol=1e-8).fit(folder / name, client=client)
            assert_allclose(model.coef_, local.coef_, atol=1e-3)
