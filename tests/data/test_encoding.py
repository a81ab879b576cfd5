"""What each kind of column becomes, checked against pandas."""

from dataclasses import replace
from datetime import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from madr_stream import MADRRegressor, open_dataset
from madr_stream.data import Span
from madr_stream.data.encoding.encoder import FIRST_LEVEL, YEAR, Term
from madr_stream.data.encoding.expansion import CodedRows, TermExpansion
from madr_stream.data.raw.levels import level_of
from madr_stream.data.raw.words import levels_of
from madr_stream.errors import DataError, UnfamiliarDataWarning

from ..data_helpers import dense
from ..table_helpers import features, shops


@pytest.fixture
def csv(tmp_path):
    def write(cells, header="x,y", end="\n"):
        lines = [header, *(f"{cell},{k % 7}.5" for k, cell in enumerate(cells))]
        (tmp_path / "t.csv").write_text(end.join(lines) + end, encoding="utf-8", newline="")
        return tmp_path / "t.csv"

    return write


def column_of(source, **options):
    with open_dataset(source, **options) as data:
        return data.schema.encoder.columns[0]


def test_the_features_are_those_that_pandas_gives():
    frame = shops().drop(columns="sales")
    frame.loc[:29, "city"] = [f"typo {k}" for k in range(30)]
    found, opened = features(frame), frame.opened.dt
    assert_allclose(found.area, frame.area.fillna(frame.area.mean()))
    expected = {"area (missing)": frame.area.isna(), "staff": frame.staff, "open": frame.open}
    expected |= {
        f"{c}={level}": frame[c] == level for c in ("city", "region") for level in set(frame[c][30:].dropna())
    }
    expected |= {"city (missing)": frame.city.isna(), "city (other)": frame.index < 30}
    expected |= {"opened (missing)": frame.opened.isna()}
    expected |= {f"opened (hour)={hour}": opened.hour == hour for hour in range(24)}
    for part, form in (("weekday", "%a"), ("month", "%b"), ("day", "%Y-%m-%d")):
        names = found.columns[found.columns.str.startswith(f"opened ({part})")]
        expected |= {name: opened.strftime(form) == name.partition("=")[2] for name in names}
        assert len(names) > 6
    assert set(found) == {*expected, "area", "opened (trend)"}
    assert_array_equal(found[list(expected)], pd.DataFrame(expected).astype(float))
    years = (opened.tz_localize(None) - pd.Timestamp(0)).dt.total_seconds() / YEAR
    assert np.ptp((found["opened (trend)"] - years).dropna()) < 1e-9


def test_calendar_parts_of_any_time():
    seconds = np.random.default_rng(0).integers(-(9 * 10**9), 9 * 10**9, 3000)
    seconds[:1500] = seconds[:1500] // 86400 * 86400 - np.arange(1500) % 2
    times = pd.to_datetime(seconds, unit="s")
    found = features(pd.DataFrame({"t": times}))
    for part, keys in (("weekday", times.day_of_week), ("month", times.month - 1), ("hour", times.hour)):
        assert_array_equal(found.filter(like=part), np.eye(keys.max() + 1)[keys])


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d %H:%M", "%Y/%m/%dT%H:%M:%S.0", "%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%d.%m.%Y %H:%M"]
    + ["%d-%b-%Y %H:%M", '"%a, %d %b %Y %H:%M"', "%d%b%Y:%H:%M:%S", "%d/%b/%Y:%H:%M", '"%B %d, %Y %H:%M"'],
)
def test_spellings_of_dates(csv, form):
    times = pd.date_range("2024-01-01", periods=90, freq="11h")
    expected = features(pd.DataFrame({"x": [*times, pd.NaT]}))
    pd.testing.assert_frame_equal(features(csv([*times.strftime(form), "NA"])), expected)


def test_the_whole_column_settles_day_and_month(csv):
    cells = ["03/04/2024"] * 40_000
    with pytest.raises(DataError, match="'03/04/2024' in column 'x' is ambiguous.*2024-12-31"):
        MADRRegressor().fit(csv(cells[:9]))
    assert column_of(csv([*cells, "13/04/2024"]), memory="16MB").day_first is True
    assert column_of(csv([*cells[:9], "04/13/2024"])).day_first is False
    with pytest.raises(DataError, match="line 4: '04/13/2024' .* not a date or time with the day first"):
        column_of(csv(["13/04/2024", "14/04/2024", "04/13/2024"]))


def test_times_of_day_and_durations(csv):
    found = features(pd.DataFrame({"x": [time(9, 30), time(17)], "d": pd.to_timedelta([1.5, 90], "s")}))
    assert (found["x (hour)=17"].tolist(), found.d.tolist()) == ([0, 1], [1.5, 90])
    pd.testing.assert_frame_equal(features(csv(["9:30", "5:00 PM"])), found.drop(columns="d"))


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("n.d.", "is not a number.*--missing-values 'n.d.'"),
        ('"$1,200"', "is not a(?!.*--missing-values)"),
        ("12 kg", "is not a"),
    ],
)
@pytest.mark.parametrize(("above", "count"), [(3, 1), (30_000, 1), (30_000, 3)])
@pytest.mark.parametrize("text", ["", "a,"])
def test_a_bad_cell_among_numbers_is_an_error(csv, cell, cause, above, count, text):
    cells = [text + each for each in ["1.5"] * above + [cell] * count + ["2"] * 9]
    path = csv(cells, "t,x,y" if text else "x,y")
    with pytest.raises(DataError, match=f"line {above + 2}: '.*' in column 'x' {cause}.*--categorical 'x'"):
        open_dataset(path, memory="16MB")
    assert "x=1.5" in features(path, categorical="x")
    if cell == "n.d.":
        assert features(path, missing_values=cell)["x (missing)"].sum() == count


@pytest.mark.parametrize("cell", ['"$1,200"', "12%", "€5", '"1,200.50"', "(300)", "1 200 €"])
def test_amounts_are_not_categories(csv, cell):
    with pytest.raises(DataError, match=r"line 2: .* in column 'x' .*; write it like 1234.5"):
        open_dataset(csv([cell] * 5))


def test_lines_are_counted_through_blank_ones_and_quoted_line_ends(csv):
    cells = ['"a\r\nb",', "\r\n\r\nb,"] * 40 + ["a,1"] * 5 + ["a,oops"]
    with pytest.raises(DataError, match="line 207: 'oops'"):
        open_dataset(csv(cells, "t,x,y", "\r\n"))


@pytest.mark.parametrize("first", ["007", "", "NA"])
def test_text_that_begins_late(csv, first):
    column = column_of(csv([first] * 8_000 + ["A", "B"] * 10_000), memory="16MB")
    assert column.levels == ("A", "B", level_of(first))[: 2 + bool(first)]


def test_levels_keep_their_spelling_in_a_column_that_began_as_numbers(csv):
    codes = ["12", "NA", "1E5", "12345678901234567891"]
    path = csv(codes * 3000 + ["A", "B"] * 10_000)
    with open_dataset(path, memory="16MB") as data:
        model = MADRRegressor(C=1).fit(data)
    assert set(model.get_feature_names_out()) == {f"x={level}" for level in (*codes, "A", "B")}
    assert_allclose(model.predict(csv(codes)), [model.predict({"x": code})[0] for code in codes])


@pytest.mark.parametrize(
    ("form", "filler"), [("{}.5 kg", ""), ("{}K", ""), ("'{}", ""), ("0 days 00:{}:00", ""), ("{}.5", "-")]
)
def test_quantities_never_become_a_category_in_silence(csv, form, filler):
    path = csv([cell for k in range(10, 50) for cell in (form.format(k), filler, filler)] * 2)
    with pytest.warns(UserWarning, match="'x' has cells such as .* --categorical 'x'"):
        column_of(path)
    assert column_of(path, categorical="x").levels
    if filler:
        assert column_of(path, missing_values=filler).kind == "number"


def test_a_target_of_amounts_is_refused_by_its_cell(csv):
    with pytest.raises(DataError, match=r"'x' holds text such as '\$1,200', not numbers; write the target"):
        open_dataset(csv(['"$1,200"'] * 5), target="x")


@pytest.mark.parametrize(
    ("name", "text"),
    [("t.txt", "x,y,t\n1,2,2024-01-01 10:30\n3,4,2024-01-02 11:30\n"), ("t.csv", "t,y\n9:30,2\n10:30,4\n")],
)
def test_times_are_not_taken_for_pairs_of_libsvm(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert "t (trend)" in features(tmp_path / name, target="y")


@pytest.mark.parametrize("cells", [["1", "2"], ["a", "b"]])
def test_an_empty_row_does_not_make_other_rows_with_gaps_empty(csv, cells):
    model = MADRRegressor(C=1).fit(csv(cells * 5))
    path = csv([])
    path.write_text("id,x\n" + (f'"7\n7",{cells[0]}\n' * 5 + "8,\n\n,\n,\n9,\n") * 9000)
    with pytest.warns(UnfamiliarDataWarning):
        found = model.set_params(memory="16MB").predict(path)
    filled, gap = model.predict({"x": cells[0]})[0], model.predict({"x": None})[0]
    assert_allclose(found, [*[filled] * 5, gap, np.nan, np.nan, gap] * 9000)


def test_a_time_is_one_level_in_every_format(csv):
    times = pd.to_datetime(["2024-01-06 00:00:00.0", "2024-01-06 10:00:00.0", "2024-01-06 10:00:00.50"] * 2)
    levels = ("2024-01-06", "2024-01-06 10:00:00", "2024-01-06 10:00:00.5")
    for table in (pd.DataFrame({"x": times}), csv(times.strftime("%Y-%m-%dT%H:%M:%S.%f"))):
        assert column_of(table, categorical="x").levels == levels
    assert tuple(map(level_of, times[:3].astype(str))) == levels


def test_gaps_that_r_writes_are_named_in_the_refusal(csv):
    for trained, new in (("", "NA"), ("NA", "")):
        model = MADRRegressor(C=1).fit(csv(["a", trained, trained] * 20))
        with pytest.raises(DataError, match="--missing-values NA"):
            model.predict(csv(["a", new, new] * 20))


def test_numbers_in_a_frame_never_become_a_category_in_silence():
    for cells in ([1.5, 2, "n.d."], ["1.5", "2", "n.d."]):
        with pytest.raises(DataError, match="row 2 .*'n.d.' in column 'x' is not a number"):
            open_dataset(pd.DataFrame({"x": cells * 2}))
    codes = pd.DataFrame({"x": ["007", "12"] * 2})
    with pytest.warns(UserWarning, match="'x' holds numbers as text"):
        assert column_of(codes).levels == ("12", "7")
    assert column_of(codes, categorical="x") == column_of(pd.DataFrame({"x": pd.Categorical([7, 12] * 2)}))


def test_one_spelling_for_each_level():
    texts = [
        "007",
        "7.0",
        "+7",
        " 7. ",
        "-0.0",
        ".50",
        "-.5",
        "00",
        "100",
        "10.10",
        "1e5",
        "True",
        " a ",
        "0x",
        "",
    ]
    levels = ["7", "7", "7", "7", "0", "0.5", "-0.5", "0", "100", "10.1", "1e5", "true", "a", "0x", ""]
    assert list(map(level_of, texts)) == levels_of(pa.array(texts)).to_pylist() == levels


def test_accents_and_spaces_have_one_spelling(csv):
    assert column_of(csv(["São Paulo", "Sa\u0303o\xa0Paulo\u2003"])).levels == ("São Paulo",)


def test_a_row_of_totals_is_refused(csv):
    with pytest.raises(DataError, match="line 5: 'Total' seems to begin a row of totals.*--categorical 'x'"):
        open_dataset(path := csv(["a", "a", "b", "Total"]))
    assert "Total" in column_of(path, categorical="x").levels


def test_blank_lines_within_a_cell_stay(csv):
    path = csv(['"a\n\n,\nb"', '"a\n\n,\nb"', '5" nail', '5" nail'], end="\n,\n")
    assert column_of(path).levels == ('5" nail', "a\n\n,\nb")


def test_a_wild_value_does_not_move_the_fill():
    values = np.r_[np.random.default_rng(0).normal(3, 1, 500), np.nan]
    assert column_of(pd.DataFrame({"x": np.r_[values, -9999]})).fills == pytest.approx([np.nanmean(values)])


@pytest.mark.parametrize(
    "kind", [pa.list_(pa.float32()), pa.large_list(pa.int8()), pa.list_(pa.float64(), 2)]
)
def test_lists(kind):
    found = features(pa.table({"v": pa.array([[9, 9], [1, 2], None, [3, 6]], kind)})[1:])
    assert found.to_dict("list") == {"v[0]": [1, 2, 3], "v[1]": [2, 4, 6], "v (missing)": [0, 1, 0]}


def test_lists_must_have_one_length():
    for above in (1, 4096):
        with pytest.raises(DataError, match=f"row {above} .*'v'.* list of 3, but others have 2"):
            open_dataset(pd.DataFrame({"v": [[1, 2]] * above + [[1, 2, 3]]}))


def test_common_levels_survive_more_distinct_ones_than_fit():
    cells = np.char.add("k", np.arange(60_000).astype(str)).astype(object)
    cells[-3000::2], cells[::40] = "late", "steady"
    assert set(column_of(pd.DataFrame({"x": cells}), memory="16MB").levels) == {"late", "steady"}


def test_levels_that_are_seen_once_stay_if_their_like_recurs():
    once, twice = [f"a{k}" for k in range(40)], [f"b{k // 2}" for k in range(40)]
    assert len(column_of(pd.DataFrame({"x": once + twice})).levels) == 60
    assert column_of(pd.DataFrame({"x": once + twice[:2]})).levels == ("b0",)


def test_a_table_needs_a_column_to_learn_from():
    with pytest.raises(DataError, match="'id' is different in each row, 'none' is empty"):
        MADRRegressor().fit(open_dataset(pd.DataFrame({"id": list("abc"), "none": None}), target=[1, 2, 3]))


def test_views_and_kept_columns():
    frame = shops()
    with open_dataset(frame, target="sales") as data:
        encoder, span = data.schema.encoder, Span(5, 300)
        coded = data.viewed(CodedRows(encoder)).read(span)
        assert [each.name for each in encoder.used] == ["area", "staff", "city", "region", "opened", "open"]
        assert_array_equal(coded.values[:, :2], frame[["area", "staff"]][5:300])
        assert_array_equal(coded.y, frame.sales[5:300])
        # Levels that are appended leave the old features as they are.
        city = encoder.columns[3]
        columns = (*encoder.columns[:3], replace(city, levels=(*city.levels, "new")), *encoder.columns[4:])
        extended = replace(encoder, columns=columns, terms=(*encoder.terms, Term(3, "level", city.n_codes)))
        rows = np.vstack([coded.values, [1, 1, FIRST_LEVEL + len(city.levels), 0, 0, 0]])
        found = dense(TermExpansion(extended)(rows))
        assert_array_equal(found[:-1, :-1], dense(data.read(span)))
        assert np.flatnonzero(found[:, -1]).tolist() == [295]
