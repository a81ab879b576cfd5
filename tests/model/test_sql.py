"""Exported SQL is run by DuckDB, SQLite and a real PostgreSQL server."""

import glob
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

from madr_stream import MADRRegressor, TwinSVR, load_model, open_dataset
from madr_stream.errors import ParameterError
from madr_stream.features.splines import HATS, LEVELS, LINE, SCORES, Basis, Line, Splines, SplineTerm
from madr_stream.model.model import Linear
from madr_stream.model.sql import to_sql
from tests.table_helpers import shops

HARD = 'it\'s "odd"; -- \\ $$ %'


@pytest.fixture(scope="module")
def psql():
    """Runs a script on a server that has its own folder and listens on the loopback address."""
    programs = [*sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")), shutil.which("initdb")]
    if not any(programs):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("PostgreSQL is missing: apt-get install postgresql")
    binaries, user = Path(programs[0]).parent, None if os.geteuid() else "nobody"  # it refuses to run as root
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(name, *words):
            subprocess.run([binaries / name, "-D", "data", *words], check=True, cwd=folder, user=user)

        def script(text):
            words = [
                "-XqAt",
                "-v",
                "ON_ERROR_STOP=1",
                "-h",
                "127.0.0.1",
                "-p",
                port,
                "-U",
                "test",
                "postgres",
            ]
            done = subprocess.run([binaries / "psql", *words], input=text.encode(), capture_output=True)
            if done.returncode:
                raise RuntimeError(done.stderr.decode())
            return done.stdout.decode()

        run("initdb", "--no-sync", "-A", "trust", "-U", "test", "-E", "UTF8", "--locale", "C")
        options = f"-h 127.0.0.1 -p {port} -k '' -c fsync=off -c timezone=Asia/Tokyo"
        run("pg_ctl", "-w", "-l", "log", "-o", options, "start")
        try:
            yield script
        finally:
            run("pg_ctl", "-w", "-m", "immediate", "stop")


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


def in_duckdb(frame, query, _):
    with duckdb.connect() as connection:
        connection.register("data", frame)
        return connection.execute(query).fetchall()


def in_sqlite(frame, query, _):
    connection = sqlite3.connect(":memory:")
    lists = {name: frame[name].map(json.dumps, "ignore") for name in frame if name == "vector"}
    frame.assign(**lists).to_sql("data", connection, index=False)
    try:
        return connection.execute(query).fetchall()
    finally:
        connection.close()


def in_postgres(frame, query, request):
    kinds = {"f": "float8", "i": "bigint", "b": "boolean", "M": "timestamp", "O": "text"}
    types = {name: kinds[kind.kind] + "tz" * hasattr(kind, "tz") for name, kind in frame.dtypes.items()}
    types |= {name: "float8[]" for name in frame if name == "vector"}
    columns = ", ".join(f"{quoted(name)} {kind}" for name, kind in types.items())
    rows = frame.to_json(orient="records", date_format="iso", date_unit="us", double_precision=15)
    script = f"""CREATE TEMP TABLE data ({columns});
        INSERT INTO data SELECT * FROM json_populate_recordset(NULL::data, $rows${rows}$rows$);
        SELECT json_agg(result) FROM ({query}) AS result;"""
    return [tuple(row.values()) for row in json.loads(request.getfixturevalue("psql")(script))]


@pytest.fixture(params=["duckdb", "sqlite", "postgres"])
def database(request):
    """Runs a model's SQL on a frame, and gives the rows."""
    run = {"duckdb": in_duckdb, "sqlite": in_sqlite, "postgres": in_postgres}[request.param]
    return lambda model, frame, keep=(): run(frame, to_sql(model.model_, request.param, keep)[0], request)


def assert_agrees(database, model, frame, stored=None):
    with open_dataset(frame, missing="fill", categorical=frame.columns.intersection(["zip"])) as rows:
        expected = model.predict(rows)
    found = [row[0] for row in database(model, frame if stored is None else stored)]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-9 * expected.std())


def hard_table(seed):
    frame, random = shops(500, seed), np.random.default_rng(seed)
    frame["opened"] += pd.to_timedelta(random.integers(10**6, size=500), "us")
    frame[HARD] = random.choice([HARD, "'); DROP TABLE data; --", "a\nb", "\\", "true", "é"], 500)
    frame["zip"] = random.choice(["007", "10", "-3.50", "0", "+", "1e3", "0.5"], 500)
    frame["day"] = pd.Timestamp("1969-12-20") + pd.to_timedelta(random.integers(25, size=500), "D")
    frame["vector"] = random.normal(size=(500, 3)).round(6).tolist()
    frame.loc[::30, "vector"] = None
    frame["sales"] += frame[HARD].str.len() / 9 + frame.zip.str.len() + frame.day.dt.day % 3
    return frame


@pytest.fixture(scope="module", params=[MADRRegressor(), TwinSVR(C=1, log_target=True)], ids=["madr", "logs"])
def model(request):
    frame = hard_table(0)
    frame.loc[:9, "sales"] *= not request.param.log_target
    with open_dataset(frame, target="sales", categorical="zip", missing_values=-999) as rows:
        return request.param.fit(rows)


def test_gaps_new_levels_and_quotes_give_our_predictions(database, model):
    frame = hard_table(1).astype({"staff": float})
    frame.loc[:40, "city"] = ["Atlantis", " Oslo\t", "", "Sa\u0303o Paulo", "town\xa01"] * 8 + [None]
    frame.loc[:9, "zip"] = ["7", "7.0", "+10", "-3.5", "-0", ".5", "100", "1000", None, "-999"]
    frame.loc[:3, [HARD, "staff", "day"]] = [["TRUE", -999, pd.NaT]] + [[None, np.nan, pd.NaT]] * 3
    frame.loc[60:61, "area"] = 1e4, -1e4
    frame.loc[100:, "opened"] += pd.to_timedelta(np.arange(400) * 47, "h")
    assert_agrees(database, model, frame)
    assert database(model, frame, ["id", HARD])[50][:2] == tuple(frame.loc[50, ["id", HARD]])


def test_cells_may_be_stored_as_text_or_under_other_types(database, model):
    frame = hard_table(2).assign(zip=7.0)
    texts = frame[["area", "open", "opened", "day"]].astype(str).replace("nan", "NA")
    assert_agrees(database, model, frame, frame.assign(**texts))
    assert_agrees(database, model, frame.assign(opened=frame.opened.dt.tz_convert("UTC"), zip=10))
    assert_agrees(database, model, frame.assign(opened=frame.opened.dt.tz_localize(None)))
    for bad in ({"area": "12 m2"}, {"day": "03/04/2024"}):
        with pytest.raises((RuntimeError, duckdb.Error, sqlite3.Error), match="12 m2|03/04/2024"):
            database(model, frame.assign(**bad))
    with pytest.raises((RuntimeError, duckdb.Error, sqlite3.Error), match="region"):
        database(model, frame.drop(columns="region"))


def test_offsets_as_others_write_them_and_no_time_that_is_half_read(database, model):
    frame = hard_table(3)[:40]
    frame["opened"] = frame.opened.dt.tz_convert("Etc/GMT-2")
    for offset in ("+02", "+0200"):
        stored = frame.assign(opened=frame.opened.dt.strftime(f"%Y-%m-%dT%H:%M:%S.%f{offset}"))
        assert_agrees(database, model, frame, stored)
    for bad in ({"day": "2024-03-04 02:00:00 PM"}, {"opened": "2024-03-04 02:00:00 PM"}):
        with pytest.raises((RuntimeError, duckdb.Error, sqlite3.Error), match="00 PM"):
            database(model, frame.assign(**bad))


def test_dates_with_the_day_first_and_times_of_day(database):
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(300) * 437, "min")
    frame = pd.DataFrame({"date": times.strftime("%d/%m/%Y"), "clock": times.strftime("%H:%M:%S")})
    assert_agrees(database, MADRRegressor().fit(frame, times.month + times.weekday + times.hour % 5), frame)


def test_months_and_placeholders(database):
    months = [f"{2015 + k // 12}-{k % 12 + 1:02}" for k in range(40)]
    frame = pd.DataFrame({"t": [*months, "9999-12-31", "0001-01-01", "1970-01-01 12:00:00", None]})
    model = MADRRegressor().fit(frame, np.arange(len(frame)) % 40)
    assert np.ptp(model.predict(frame)[-4:]) == 0
    assert_agrees(database, model, frame)


def test_times_as_levels(database):
    frame = pd.DataFrame({"t": pd.Timestamp("2024-01-06") + pd.to_timedelta([0, 10, 24] * 4, "h")})
    model = MADRRegressor().fit(frame.astype("category"), [1, 5, 2] * 4)
    assert np.ravel(database(model, frame)) == pytest.approx(model.predict(frame))
    assert model.predict(frame.iloc[0].to_dict()) == pytest.approx(model.predict(frame)[0])


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_a_date_may_be_the_code_for_a_gap(database, zone):
    times = pd.to_datetime(["2024-01-06", "2024-01-09", "2099-12-31"] * 4).tz_localize(zone)
    frame = pd.DataFrame({"t": times, "y": [1, 5, 2] * 4})
    with open_dataset(frame, target="y", missing_values="2099-12-31") as rows:
        model = MADRRegressor().fit(rows)
    expected = [model.predict({"t": each})[0] for each in (*times[:2], None)] * 4
    assert "t (missing)" in model.get_feature_names_out()
    assert model.predict(frame) == pytest.approx(expected)
    assert model.predict({"t": times[2]})[0] == pytest.approx(expected[2])
    assert np.ravel(database(model, frame)) == pytest.approx(expected)


def test_yes_and_no_may_have_become_booleans():
    frame = pd.DataFrame({"insured": ["yes", "No"] * 10})
    query, _ = to_sql((model := MADRRegressor().fit(frame, [3, 1] * 10)).model_)
    assert np.ravel(in_duckdb(frame == "yes", query, None)) == pytest.approx(model.predict(frame))
    assert model.predict(frame == "yes") == pytest.approx(model.predict(frame))
    assert model.predict({"insured": False}) == model.predict({"insured": "No"})


@pytest.fixture(scope="module")
def wide():
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(30, 1005)).round(6)).add_prefix("x")
    y = frame.sum(axis=1)
    frame = frame.mask(np.arange(30)[:, None] == np.arange(1005) % 30)
    return MADRRegressor(C=0, lambda2=1).fit(frame, y), frame


def test_more_terms_than_one_sum_may_have(database, wide):
    assert np.count_nonzero(wide[0].coef_) > 2000
    assert_agrees(database, *wide)


@pytest.fixture(scope="module")
def every_term():
    """Random coefficients on each product of two kinds of basis, and on a large table that is mostly zero."""
    frame = hard_table(0)
    estimator = MADRRegressor(kernel="spline", interactions=0, log_target=True)
    model, random = (
        estimator.fit(frame.drop(columns=["sales", "zip"]), frame.sales).model_,
        np.random.default_rng(0),
    )
    at = model.schema.feature_names.index
    area, city, day, staff = at("area"), at("city (key)"), at("opened (key)"), at("staff")

    def hats(variable, low, high, size):
        return Basis(variable, HATS, size, tuple(np.sort(random.uniform(low, high, size)).tolist()))

    firsts = [Basis(city, LEVELS, 9), Basis(city, SCORES, 1, (0.5, -1, 2, 0.25)), hats(area, 30, 70, 9)]
    firsts += [Basis(at("opened (month code)"), LEVELS, 13), Basis(area, LINE, 1, (40, 50, 65))]
    seconds = [
        Basis(day, LEVELS, 20),
        Basis(staff, LINE, 1, (2, 3, 7)),
        hats(at("day (trend)"), -0.02, 0.02, 5),
    ]
    bases = [*product(firsts, seconds), *((each,) for each in firsts), (hats(area, 20, 80, 259),)]
    bases += [(Basis(city, LEVELS, 1000), hats(at("vector[1]"), -2, 2, 65))]
    lines = Line(area, 50, 0.1, 10, 90), Line(staff, 4, 0.3), Line(at("area (missing)"), 0.1, 1)
    splines = Splines(model.schema.n_features, lines, tuple(SplineTerm(each, 0.7) for each in bases))
    coef = random.normal(0, 0.1, splines.n_features) * (np.arange(splines.n_features) < 4000)
    return estimator._adopt(replace(model, splines=splines, prediction=Linear(coef, 3.0)))


def test_every_kind_of_spline_term(database, every_term):
    frame = hard_table(4).drop(columns="zip")
    frame.loc[:3, "area"] = -1e6, 1e6, 5, 95
    frame.loc[4:9, "city"] = "Atlantis"
    frame.loc[400:, "opened"] += pd.to_timedelta(np.arange(-50, 50) * 170, "h")
    ids, found = zip(*database(every_term, frame, ["id"]), strict=True)
    with open_dataset(frame, missing="fill") as rows:
        expected = pd.Series(every_term.predict(rows), frame.id)
    np.testing.assert_allclose(found, expected[list(ids)], rtol=1e-9)


def test_more_columns_than_a_database_allows_are_refused(wide):
    with pytest.raises(ParameterError, match="1,705 columns at once, and PostgreSQL allows 1,664"):
        to_sql(wide[0].model_, "postgres", [f"k{j}" for j in range(700)])


@pytest.mark.parametrize("kernel", ["linear", "spline"])
@pytest.mark.parametrize("log_target", [False, True])
def test_a_model_that_fills_no_gaps_gives_null(database, log_target, kernel):
    X = np.random.default_rng(0).normal(size=(50, 2)).round(6)
    model = MADRRegressor(log_target=log_target, kernel=kernel).fit(X, np.exp(X[:, 0]) + X[:, 0] ** 2)
    rows = database(model, pd.DataFrame({"0": [X[0, 0], np.nan], "1": X[:2, 1]}))
    assert rows == [(pytest.approx(model.predict(X)[0], rel=1e-12),), (None,)]


def test_the_command(cli):
    cli("train data.csv")
    assert cli("export data.madr -o m.sql --keep price --json")["columns"][:3] == ["age", "height", "rooms"]
    frame = pd.read_csv("data.csv")
    found = np.array(in_duckdb(frame, Path("m.sql").read_text(), None))
    np.testing.assert_allclose(found, np.c_[frame.price, load_model("data.madr").predict(frame)])
    assert "OFFSET" in cli("export data.madr -o m.sql --dialect sqlite").out + Path("m.sql").read_text()
    assert "is for SQL" in cli("export data.madr -o m.model --keep age", code=2).err
    assert "apart" in cli("export data.madr -o m.sql --keep AGE", code=2).err
    cli("train data.csv --kernel spline")
    for format in ("liblinear", "libsvm"):
        assert "spline model" in cli(f"export data.madr -o m.model --format {format}", code=2).err
    cli("train data.csv --kernel rbf --gamma scale --n-components 20")
    assert "rbf kernel" in cli("export data.madr -o m.sql", code=2).err
