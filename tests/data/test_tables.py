"""CSV, TSV and Parquet files, from the path to the rows."""

import gzip
import sys
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from madr_stream.data import ReadOptions, Schema, open_files
from madr_stream.data.encoding.decision import encoded
from madr_stream.data.formats.detection import file_format
from madr_stream.data.formats.tables import open_table
from madr_stream.data.raw.store import Store
from madr_stream.data.raw.table import complete
from madr_stream.errors import BudgetError, DataError
from madr_stream.system.resources import MB, Resources

BODY = "1.5,2,10\n-3,0.25,20\n5,6,30.5\n"
CLEAN = "a,b,y\n" + BODY
X, Y = [[1.5, 2], [-3, 0.25], [5, 6]], [10, 20, 30.5]
MODEL = Schema(2, ("a", "b"), "y")
SMALL_BLOCKS = Resources(400_000, 2)


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", model=None, resources=SMALL_BLOCKS, **options):
        path = tmp_path / name
        if callable(content):
            content(path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        kind, store = file_format(str(path)), Store.within(resources)
        source = open_table(str(path), kind, ReadOptions(**options), model, resources, True, store)
        complete([source], resources.threads)
        if source.is_raw:  # a word among numbers is judged with all of its column
            (source,) = encoded([source], ReadOptions(**options), resources, model)
        rows = source.read(0, source.n_rows)
        y, weights = (None if part is None else part.tolist() for part in (rows.y, rows.weights))
        return SimpleNamespace(
            X=rows.values.tolist(), y=y, weights=weights, schema=source.schema, source=source
        )

    return read


FORMS = {
    "clean": CLEAN,
    "Excel": "\ufeff" + CLEAN.replace("\n", "\r\n") + ",,\r\n,,\r\n",
    "European Excel": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "savetxt": "# a,b,y\n" + BODY,
    "spaces": CLEAN.replace(",", " "),
    "old Mac": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN[:-1],
    "padded": CLEAN.replace(",", ", "),
    "empty rows": CLEAN.replace("\n", "\n\n  \n,,\n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator below the header": "a,b,y\n" + BODY.replace("\n", ",\n"),
    "quoted": '"' + CLEAN[:-1].replace(",", '","').replace("\n", '"\n"') + '"\n',
    "title": "Sales, 2024\n\n" + CLEAN,
    "padded title": "Report,,\nRows,3,\n,,\n" + CLEAN,
    "group names": "in,in,out\n" + CLEAN,
    "row labels": ",a,b,y\n0,1.5,2,10\n1,-3,0.25,20\n2,5,6,30.5\n",
    "signs": "a,b,y\n+1.5,2.,1E+1\n-3,.25,20\n5,6,30.5\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_give_the_same_rows(read, form):
    found = read(FORMS[form])
    assert (found.X, found.y, found.schema) == (X, Y, MODEL)


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("", None),
        ("0,1,2\n", ("0", "1")),
        ("990,1000,y\n", ("990", "1000")),
        ("7157,672,y\n", ("7157", "672")),
        ("\xb0C,b,y\n", ("\\xb0C", "b")),
    ],
)
def test_headers(read, header, names):
    found = read((header + BODY).encode("cp1252"))
    assert (found.X, found.schema.feature_names) == (X, names)


@pytest.mark.parametrize("name", ["t.csv", "t [1]*.CSV.gz", "t.tsv", "t.parquet"])
def test_what_pandas_writes_is_read_exactly(read, tmp_path, name):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        rng.normal(size=(900, 4)) * 10.0 ** rng.integers(-40, 40, (900, 4)), columns=[*"abwy"]
    )
    frame = frame.assign(
        w=frame.w.abs(), flag=frame.a > 0, n=np.arange(900), note=['a, "b"\nc', "d", ""] * 300
    )
    frame.index = rng.permutation(900)

    def write(path):
        frame.to_parquet(path, row_group_size=400) if "parquet" in name else frame.to_csv(
            path, sep=",\t"["tsv" in name]
        )

    found = read(write, name, target="Y", weights="w", drop=("note",))
    assert found.schema == Schema(4, ("a", "b", "flag", "n"), "y", weights="w")
    assert frame[["a", "b", "flag", "n"]].to_numpy(float).tolist() == found.X
    assert (found.y, found.weights) == (frame.y.tolist(), frame.w.tolist())
    with open_files(tmp_path / name, ReadOptions(target="y"), Resources(16 * MB, 2)) as data:
        assert data.schema.encoder.columns[-1].levels == ('a, "b"\nc', "d")


def test_features_can_be_chosen(read):
    for features in (("b", "a"), "b,a"):
        found = read(CLEAN, features=features)
        assert (found.X, found.y) == ([row[::-1] for row in X], Y)
    with pytest.raises(DataError, match="lacks the column 'z'; it has 'a', 'b', 'y'"):
        read(CLEAN, target="z")
    with pytest.raises(DataError, match="'a', cannot also be a feature"):
        read(CLEAN, target="a", features="a")


@pytest.mark.parametrize(
    ("text", "model", "y"),
    [
        ("Y,note,B ,A\n3,x,2,1\n", MODEL, [3]),
        ("b,a,id\n2,1,7\n", MODEL, None),
        ("a,b,y\n1,2,unknown\n", MODEL, None),
        ("a,b,y\n1,2,\n", MODEL, None),
        ("1,2\n", MODEL, None),
        ("b,a,t\n2,1,3\n", Schema(2, ("a", "b")), [3]),
        ("p,q,t\n1,2,3\n", Schema(2), [3]),
        ("p,q\n1,2\n", Schema(2), None),
        ("3,1,2\n", Schema(2, target="column1"), [3]),
        ("1,2\n", Schema(2, target="column1"), None),
    ],
)
def test_columns_are_matched_to_a_model(read, text, model, y):
    found = read(text, model=model)
    assert (found.X, found.y) == ([[1, 2]], y)


@pytest.mark.parametrize(
    ("text", "model", "message"),
    [
        ("a,y\n1,2\n", MODEL, "lacks the column 'b'"),
        ("a,y\n1,2\n", Schema(2, ("a", "A")), "lacks the column 'A'"),
        ("a,y\n1,2\n", Schema(2, target="y"), "has 1 features, but the model is expecting 2"),
        ("3,1,2\n", MODEL, "--target"),
    ],
)
def test_columns_that_do_not_match_a_model(read, text, model, message):
    with pytest.raises(DataError, match=message):
        read(text, model=model)


def test_one_column_with_a_missing_value_keeps_its_rows(read):
    found = read('a\n1\n""\n3\n', model=Schema(1, ("a",), "y"), missing="drop")
    np.testing.assert_equal(found.X, [[1], [np.nan], [3]])


def test_missing_values_are_passed_on_for_dropping(read):
    found = read("a,b,y\nNA,NA,NA\n1,,3\n,,\n4, ?,inf\n", missing="drop")
    np.testing.assert_equal(found.X, [[np.nan, np.nan], [1, np.nan], [4, np.nan]])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1,x,3", "'x' in column 'b' is not a number.*--drop 'b'"),
        ("1,,3", "'' in column 'b' is missing.*--missing drop"),
        ("1,2,inf", "'inf' in column 'y' is missing, NaN or infinite"),
        ("1,2", "expected 3 cells, but found 2"),
        ("1,2,5,3", "expected 3 cells, but found 4"),
        ('"1,234.5",2,3', "'1,234.5' in column 'a' has a thousands separator"),
        ("1_0,2,3", "'1_0' in column 'a' is not a number"),
    ],
)
@pytest.mark.parametrize("repeats", [0, 1000])
def test_bad_rows_are_located(read, line, message, repeats):
    with pytest.raises(DataError, match=f"t.csv, line {4 + 3 * repeats}: {message}"):
        read("Title\n\na,b,y\n" + BODY * repeats + line + "\n" + BODY * 2, missing="error")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("y\n1\n2\n", "no feature columns"),
        ("a,a,y\n" + BODY, "2 columns named 'a'"),
        ("b,y\n" + BODY, "line 1: the header has 2 names, but the rows have 3 cells"),
        ("a,b,y\nkg,m,s\n" + BODY, "line 2: 'kg' in column 'a'"),
        ("5.5,1,#REF!,3\n" + "1.5,2,3,4\n" * 3, "line 1: .*'#REF!' stands where.*--header.*--no-header"),
        ("a;y\n1,234;1\n2,345;2\n", "thousands separator or the wrong decimal mark"),
        ("a;y\n762;1\n1.416;2\n1.400;3\n", "'1.400' in column 'a' seems to have a thousands separator"),
        ("a;y\n1;1\n2;2\n3;3;3\n4;4\n5;5\n", "line 4: expected 2 cells"),
        ("a,y,\n" + "1,2,\n" * 99 + "1,2,3\n", "line 101: '3' .* no name"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_tables(read, content, message):
    with pytest.raises(DataError, match=message):
        read(content)


@pytest.mark.parametrize("content", ["", "\n\n", "a,b,y\n", "a,b,y\n,,\n"])
def test_a_table_needs_rows(tmp_path, content):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(DataError, match="t.csv has no rows"):
        open_files(tmp_path / "t.csv", ReadOptions(), SMALL_BLOCKS)


def test_a_stray_quote_swallows_no_rows(read):
    top = "a,y,note\n" + '1,2,5" nail\n' * 999
    assert len(read(top, drop=("note",)).y) == 999
    with pytest.raises(DataError, match="line 1001: .*quotes do not pair up"):
        read(top + '1,2,"open\n3,4,x\n', drop=("note",))


def test_damaged_files(read, tmp_path):
    with pytest.raises(DataError, match="t.csv.gz, line 1: .*cut off"):
        read(gzip.compress(CLEAN.encode())[:-9], "t.csv.gz")
    with pytest.raises(DataError, match="t.parquet is cut off"):
        read(pd.DataFrame({"a": [1], "y": [2]}).to_parquet()[:-9], "t.parquet")
    for name in ("absent.csv", "absent.parquet"):
        with pytest.raises(FileNotFoundError):
            open_files(tmp_path / name, ReadOptions(), SMALL_BLOCKS)


def test_too_many_columns_for_the_memory(read):
    with pytest.raises(BudgetError, match="reading 2,000 columns of text needs memory=41MB"):
        read("1," * 1999 + "1\n", resources=Resources(16 * MB))


@pytest.mark.parametrize(("megabytes", "place"), [(41, "a temporary file"), (100, "memory")])
def test_rows_stay_in_memory_only_beside_what_their_columns_need(read, megabytes, place):
    text = ("1," * 1999 + "1\n") * 100
    assert place in read(text, resources=Resources(megabytes * MB).with_room()).source.access


@pytest.mark.parametrize("resources", [SMALL_BLOCKS, Resources()])
def test_parquet_types(read, resources):
    columns = {
        "single": pa.array([0.5, None], pa.float32()),
        "half": pa.array(np.array([1, 2], np.float16)),
        "big": [2**62 + 1, None],
        "decimal": [Decimal("0.1"), Decimal("-1234567.891")],
        "a.b": pa.array([7, 8]).dictionary_encode(),
        "y": pa.array([1, 255], pa.uint8()),
    }
    found = read(lambda path: parquet.write_table(pa.table(columns), path), "t.parquet", resources=resources)
    np.testing.assert_equal(found.X, [[0.5, 1, 2.0**62, 0.1, 7], [np.nan, 2, np.nan, -1234567.891, 8]])
    assert found.y == [1, 255]


def test_without_pyarrow_the_message_gives_the_command(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DataError, match="pip install pyarrow"):
        read(CLEAN)
