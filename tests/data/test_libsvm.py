"""LIBSVM files, from the path to the rows."""

import bz2
import gzip
import io
import lzma
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from madr_stream.data import Dataset, ReadOptions, Schema
from madr_stream.data.chunk import concatenate
from madr_stream.data.formats.text.libsvm import open_libsvm
from madr_stream.errors import BudgetError, DataError
from madr_stream.system.resources import MB, Resources

CLEAN = b"1 1:0.5 3:-2\n-2.5 2:4\n3\n"
X, Y = [[0.5, 0, -2], [0, 4, 0], [0, 0, 0]], [1, -2.5, 3]
TINY_BLOCKS = Resources(40_000, 3)
FILLER = b"1 1:1 2:2\r\n" * 500


@pytest.fixture
def read(tmp_path):
    def read(*texts, model=None, resources=TINY_BLOCKS, suffix="", **settings):
        paths = [tmp_path / f"part{k}.svm{suffix}" for k in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text)
        options = ReadOptions(**settings)
        sources = open_libsvm(list(map(str, paths)), options, model, resources)
        with Dataset(sources, resources, options) as data:
            rows = concatenate(list(data.chunks(MB)))
        X = rows.matrix().toarray().tolist()
        return SimpleNamespace(X=X, y=rows.y.tolist(), weights=rows.weights, schema=data.schema, data=data)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN[:-1],
        CLEAN.replace(b"\n", b"\r\n"),
        CLEAN.replace(b"\n", b"\r"),
        CLEAN.replace(b" ", b"\t"),
        b"\xef\xbb\xbf" + CLEAN.replace(b" ", b"  ").replace(b"\n", b" \n\n \n"),
        b"# caf\xe9\n+1 qid:7 1:5e-1 3:-2# 9:9\n-2.5 qid:7 2:+4. # x\n3 qid:8\n#",
        b"1 3:-2 1:.5\n-2.5 1:0 2:4\n3\n",
        b"1 0:0.5 2:-2\n-2.5 1:4\n3\n",
    ],
)
def test_ordinary_forms_give_the_same_rows(read, text):
    found = read(text)
    assert (found.X, found.y, found.weights) == (X, Y, None)


@pytest.mark.parametrize("seed", range(6))
def test_agrees_with_scikit_learn(read, seed):
    rng = np.random.default_rng(seed)
    matrix = sparse.random(400, 30, rng.uniform(0.02, 0.5), "csr", random_state=seed)
    matrix.data = rng.normal(size=matrix.nnz) * 10.0 ** rng.integers(-30, 30, matrix.nnz)
    file = io.BytesIO()
    dump_svmlight_file(
        matrix, rng.normal(size=400), file, zero_based=seed < 3, comment="a", query_id=range(400)
    )
    expected, y = load_svmlight_file(io.BytesIO(file.getvalue()))
    found = read(file.getvalue(), resources=Resources(40_000, 1 + seed % 3))
    assert (found.X, found.y, found.schema.zero_based) == (expected.toarray().tolist(), y.tolist(), seed < 3)


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".BZ2", bz2), (".xz", lzma)])
def test_archives(read, suffix, module):
    packed = module.compress(CLEAN * 300)
    assert read(packed + packed, suffix=suffix).X == X * 600
    assert read(CLEAN, suffix=suffix).X == X  # a browser may unpack a download, and keep its name
    for bad in (packed[:-6], packed[:20] + bytes(8) + packed[28:]):
        with pytest.raises(DataError, match=r"part0.svm.\w+, line \d+: .*cut off or damaged"):
            read(bad, suffix=suffix, resources=Resources())


def use_stdin(monkeypatch, raw):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BufferedReader(raw)))


def test_standard_input(monkeypatch):
    use_stdin(monkeypatch, io.BytesIO(CLEAN * 300))
    (source,) = open_libsvm(["-"], ReadOptions(), None, TINY_BLOCKS)
    assert (source.name, source.read(0, 900).y.tolist()) == ("standard input", Y * 300)


@pytest.mark.parametrize("last, dtype", [(0.5, "f4"), (0.1, "f8"), (2**24 + 1, "f8"), (1e300, "f8")])
def test_values_are_narrowed_only_if_all_stay_exact(read, last, dtype):
    found = read(FILLER + b"1 1:%r\n" % last + FILLER)
    assert [[1, 2]] * 500 + [[last, 0]] + [[1, 2]] * 500 == found.X
    assert found.data.sources[0].values.dtype == dtype


def test_a_late_zero_moves_every_earlier_row(read):
    found = read(FILLER, b"", FILLER + b"2 0:7\n" + FILLER, b"3 3:1\n")
    assert found.schema == Schema(4, zero_based=True)
    assert found.X == [[0, 1, 2, 0]] * 1000 + [[7, 0, 0, 0]] + [[0, 1, 2, 0]] * 500 + [[0, 0, 0, 1]]


def test_options_set_the_base_and_the_width(read):
    assert read(b"1 1:5\n", zero_based=True, n_features=3).X == [[0, 5, 0]]
    assert read(b"1 2:5\n", n_features=2).X == [[0, 5]]
    with pytest.raises(DataError, match="line 1: '3:5' .* 2 features that --n-features sets"):
        read(b"1 3:5\n", n_features=2)
    with pytest.raises(DataError, match="from 0 to 2, more than 2 features"):
        read(b"1 2:5\n" + FILLER + b"1 0:1\n", n_features=2)
    with pytest.raises(DataError, match="no named columns"):
        read(CLEAN, drop=("a",))


def test_prediction_keeps_the_models_base(read):
    assert read(b"1 1:5\n", model=Schema(3, zero_based=True)).X == [[0, 5, 0]]
    assert read(b"1 0:5\n", model=Schema(2)).X == [[5, 0]]
    assert read(b"1 0:5\n", model=Schema(2, zero_based=False), zero_based=True, n_features=2).X == [[5, 0]]
    with pytest.raises(DataError, match="--zero-based has two readings"):
        read(b"1 0:5\n", model=Schema(2, zero_based=False), zero_based=True)
    with pytest.raises(DataError, match="'0:5' .* for this model indices start at 1"):
        read(b"1 0:5\n", model=Schema(2, zero_based=False))


def test_unseen_features_count_as_zero_with_one_warning(read):
    text = b"1 9:1 2:5 3:1\n2 9:1\n3 1:4\n" * 100
    with pytest.warns(UserWarning, match="^2 features that training never saw") as caught:
        assert read(text, text, model=Schema(2, zero_based=False)).X == [[0, 5], [0, 0], [4, 0]] * 200
    assert len(caught) == 1


def test_weights(read):
    found = read(b"1:0.25 2:1\n3:2 2:1\n")
    assert (found.y, found.weights.tolist()) == ([1, 3], [0.25, 2])
    assert read(b"1:0.25 2:1\n", model=found.schema).X == [[0, 1]]
    assert read(FILLER + b"0.5:3 1:1\n").weights.tolist() == [1] * 500 + [3]


def test_a_missing_label_is_not_taken_for_a_weight(read):
    with pytest.raises(DataError, match="line 1: the label seems to be missing"):
        read(b"1:0.5 2:1\n", model=Schema(2, zero_based=False))
    with pytest.raises(DataError, match="line 501: the label seems to be missing"):
        read(FILLER + b" 1:0.5 2:1\n" + FILLER)


def test_missing_values_can_be_dropped(read):
    found = read(b"1 1:nan\nNaN 1:1\n2 1:-inf\n3 1:2\n", missing="drop")
    assert (found.weights.tolist(), found.data.n_dropped) == ([0, 0, 0, 1], 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"1 2:1 5:1 2:3", "the index 2 is repeated"),
        (b"1 2:1 3:", "'3:' is cut off"),
        (b"1 2:1e-", "'2:1e-' is cut off"),
        (b"1 2:1 3", "'3' has no colon"),
        (b"1 2:nan", "'2:nan' is not a finite number.*--missing drop"),
        (b"1 2:1e999", "'2:1e999' is not a finite"),
        (b"inf 2:1", "'inf' is not a finite"),
        (b"1 2:0,5", "'2:0,5' has a decimal comma"),
        (b"1,2 2:1", "'1,2' has a comma; a row has one label"),
        (b"1\t0.5\t0.25", "'0.5' has no colon.*dense table"),
        (b"1 1000000000000000000:1", ".* past the limit of 2,147,483,647 features"),
        (b"1 18446744073709551617:1", ".* past the limit"),
        (b"1 -1:1", "'-1:1' has a negative index"),
        (b"1:-2 2:1", "'1:-2' has a negative weight"),
        (b"1 2:0x10", "'2:0x10' is not an index:value pair"),
        (b"cat 2:1", "'cat' is neither a numeric label"),
        ("1 2:1".encode("utf-16"), ".* not UTF-8 text"),
    ],
)
def test_bad_lines_are_located(read, line, message):
    with pytest.raises(DataError, match=f"part1.svm, line 501: {message}"):
        read(CLEAN, FILLER + line + b"\n" + FILLER + b"another fault\n")


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_lines_are_counted_wherever_blocks_end(read, end):
    for shift in range(8):
        with pytest.raises(DataError, match="line 201:"):
            read(b" " * shift + (b"1 1:1" + end) * 200 + b"x")


@pytest.mark.parametrize(
    ("text", "message"), [(b"", "no rows"), (b"# a\n", "no rows"), (b"1\n2\n", "no index:value")]
)
def test_files_with_nothing_to_learn_from(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


def test_a_long_line_gets_the_memory_that_its_error_names(read):
    text = FILLER + b"1 1:2" + b" " * (MB - 10) + b"\n" + FILLER
    with pytest.raises(BudgetError, match="line 501: .* needs memory=24MB"):
        read(text, resources=Resources(23 * MB, 2))
    assert read(text, resources=Resources(24 * MB, 2)).X[499:502] == [[1, 2], [2, 0], [1, 2]]


def test_an_endless_line_is_refused_in_bounded_memory(monkeypatch):
    class Endless(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            buffer[:] = b"1" * len(buffer)
            return len(buffer)

    use_stdin(monkeypatch, Endless())
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="line 1: the line is longer than the limit of 256MB"):
            open_libsvm(["-"], ReadOptions(), None, Resources(16 * MB, 2))
        assert tracemalloc.get_traced_memory()[1] < 16 * MB
    finally:
        tracemalloc.stop()
