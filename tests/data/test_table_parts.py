"""However a text table is cut up, it gives the features of the one file."""

import gzip
import io
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from madr_stream import MADRRegressor, open_dataset
from madr_stream.errors import DataError

from ..table_helpers import features

CODES = {
    "numbers": ["12", "NA", "1E5", "100000", "12345678901234567891", "12345678901234567892", "", "-9"],
    "gaps": ["NA", "", "?"],
    "booleans": ["True", "False", "None"],
    "one word": ["1", "2", "NA", "3", "4", "5", "A"],
}


def table(cells, other="x"):
    numbers = range(len(cells))
    return pd.DataFrame({"code": cells, other: [k % 5 for k in numbers], "y": [k % 7 + 0.5 for k in numbers]})


def write_parts(folder, codes):
    """The path of the whole table, and those of its parts."""
    frame = table(codes + ["A", "B", "NA", "1E5", "True", "C", "D", "E", "F"] * 9 + codes)
    frame.to_csv(folder / "whole.csv", index=False)
    paths = [folder / f"{k}.csv" for k in range(3)]
    frame[: len(codes)].to_csv(paths[0], index=False)
    frame[len(codes) : -len(codes)].to_csv(paths[1], index=False)
    frame[-len(codes) :][["x", "code", "y"]].to_csv(paths[2], index=False)
    return folder / "whole.csv", paths


@pytest.mark.parametrize("options", [{}, {"missing_values": "-9"}])
@pytest.mark.parametrize("codes", CODES)
def test_a_part_that_looks_like_numbers_keeps_its_levels(tmp_path, codes, options):
    whole, parts = write_parts(tmp_path, CODES[codes])
    found = features(parts, **options)
    pd.testing.assert_frame_equal(found, features(whole, **options))
    assert found["code=NA"].sum() == 9 + 2 * CODES[codes].count("NA")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("other", [0, "text"])
def test_standard_input_keeps_the_levels_of_a_column_that_began_as_numbers(
    tmp_path, monkeypatch, pack, other
):
    frame = table(CODES["numbers"] * 1500 + ["A", "B", "1E5", "C"] * 6000).assign(x=other)
    frame.to_csv(path := tmp_path / "t.csv", index=False)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(pack(path.read_bytes()))))
    found = features("-", memory="16MB")
    pd.testing.assert_frame_equal(found, features(path))
    assert found["code=1E5"].sum() == 7500


def test_a_word_in_one_part_of_a_column_of_numbers_is_an_error(tmp_path):
    for name, cells in (("a", ["1", "2", "3"] * 9), ("b", ["4", "oops", "5"])):
        table(cells).to_csv(tmp_path / f"{name}.csv", index=False)
    with pytest.raises(DataError, match=r"b.csv, line 3: 'oops' in column 'code' is not a number"):
        features(tmp_path)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_a_folders_level_keeps_its_spelling_though_it_reads_as_a_number(tmp_path, suffix):
    codes = ["1E5", "Nan", "true", "12345678901234567891", "7", *"ABCDEF"]
    for k, code in enumerate(codes):
        (folder := tmp_path / f"code={code}").mkdir()
        part = pd.DataFrame({"x": np.arange(9.0), "y": np.arange(9.0) + k})
        getattr(part, f"to_{suffix}")(folder / f"part.{suffix}", index=False)
    with open_dataset(tmp_path) as dataset:
        assert set(dataset.schema.feature_names) == {"x", *(f"code={code}" for code in codes)}


@pytest.mark.parametrize(
    "text, message",
    [
        ("a,b\n1,\n2,\n", "'b' is empty, so name another with --target"),
        ("a,b\n1,2\n3\0,4\n", "line 3: .*UTF-8"),
    ],
)
def test_errors_name_an_empty_target_and_the_line_of_a_null_byte(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        MADRRegressor().fit(tmp_path / "t.csv")
