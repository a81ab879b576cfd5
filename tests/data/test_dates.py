"""Spellings of dates, and dates that stand for none."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from madr_stream import MADRRegressor, load_model, open_dataset

from ..table_helpers import features

TIMES = pd.Timestamp("2015-01-03 00:20") + pd.to_timedelta(np.arange(300) * 271, "h")


def table(cells):
    return pd.DataFrame({"when": cells, "y": np.arange(len(cells)) / 100 + np.cos(np.arange(len(cells))) / 9})


@pytest.mark.parametrize(
    ("form", "unit"),
    [
        *((form, "M") for form in ("%Y-%m", "%m/%Y", "%b %Y", "%B-%Y", "%YM%m", "%Y %b")),
        *((form, "D") for form in ("%B %dth, %Y", "%dth of %B %Y", "%b-%d-%Y", "%b %d, %y", "%Y-%b-%d")),
        *((form, "D") for form in ("%Y年%m月%d日", "%d. %m. %Y", "%Y. %m. %d.", "%d. %b %Y")),
        *((form, "m") for form in ("%a %b %e %H:%M:%S %Y", "%a %b %d %H:%M:%S CET %Y", "%Y%m%dT%H%M%S")),
        *((form, "m") for form in ("%F %T EST", "%F %T,000", "%B %d, %Y at %I:%M\u202f%p")),
        ("%a %b %d %Y %T GMT+0100 (Central European Time)", "m"),
    ],
)
def test_a_spelling_gives_the_features_of_typed_times(tmp_path, form, unit):
    table([time.strftime(form) for time in TIMES]).to_csv(tmp_path / "t.csv", index=False)
    typed = table(TIMES.to_numpy().astype(f"M8[{unit}]").astype("M8[s]"))
    pd.testing.assert_frame_equal(features(tmp_path / "t.csv"), features(typed, target="y"), atol=1e-5)


@pytest.mark.parametrize("form", ["%d-%m-%y", "%b-%y", "%d mars %Y", "%F %Hh%M"])
def test_dates_that_cannot_be_read_are_named(form):
    with pytest.warns(UserWarning, match="'when' has cells such as .* spelling of a date is ambiguous"):
        features(table(TIMES.strftime(form).repeat(2)), target="y")


def test_seasons_are_levels():
    seasons = [f"{year}-{year % 100 + 1:02}" for year in range(2001, 2016)] * 3
    assert "when=2011-12" in features(table(seasons), target="y")


@pytest.mark.parametrize("share", [0.01, 0.7])
@pytest.mark.parametrize(
    "code", ["9999-12-31 23:59:59", "0001-01-01", "1900-01-01", "1970-01-01", "2222-02-22"]
)
def test_a_placeholder_is_a_gap_in_text_typed_times_and_a_dict(tmp_path, code, share):
    unknown = np.random.default_rng(0).random(len(TIMES)) < share
    days = TIMES.strftime("%F")
    with_gaps, with_codes = (table(np.where(unknown, each, days)) for each in ("", code))
    expected = MADRRegressor().fit(with_gaps[["when"]], with_gaps.y).predict(with_gaps)
    with_codes.to_csv(tmp_path / "t.csv", index=False)
    typed = pa.table({"when": pa.array(list(with_codes.when)).cast(pa.timestamp("s")), "y": with_codes.y})
    for source in (tmp_path / "t.csv", typed):
        with open_dataset(source, target="y") as data:
            MADRRegressor().fit(data).save(tmp_path / "m.madr")
        model = load_model(tmp_path / "m.madr")
        assert_allclose(model.predict(source), expected, atol=1e-3)
        assert_allclose(model.predict({"when": code}), expected[unknown][0], atol=1e-3)


def test_a_usual_placeholder_need_not_occur_in_training():
    frame = table(TIMES)
    model = MADRRegressor().fit(frame[["when"]], frame.y)
    assert model.predict({"when": "9999-12-31"}) == model.predict({"when": None})
    assert model.predict({"when": "2060-01-01"})[0] > 10


def test_a_placeholder_in_utc_leaves_the_zone_alone():
    local = [time.isoformat() for time in TIMES.tz_localize("UTC").tz_convert("America/New_York")]
    with_gap, with_code = (table([*local, each]) for each in ("", "1970-01-01T00:00:00Z"))
    pd.testing.assert_frame_equal(features(with_code, target="y"), features(with_gap, target="y"))


@pytest.mark.parametrize("first", ["1900-01-01", "1960-01-01", "1970-01-01"])
@pytest.mark.parametrize("step", ["D", "YS"])
def test_a_series_may_run_through_a_usual_placeholder(first, step):
    assert "when (missing)" not in features(table(pd.date_range(first, periods=60, freq=step)), target="y")


def test_python_objects_of_several_types_are_read_as_their_text_is():
    def fitted(cells):
        frame = table(pd.Series(cells, dtype=object))
        return MADRRegressor(C=1).fit(frame[["when"]], frame.y)

    times = list(TIMES.to_pydatetime())
    cells = [times[0].date(), *times[1:]]  # the others keep their hours
    assert_allclose(fitted(cells).coef_, fitted(list(map(str, cells))).coef_)
    for serial in (45000, 45000.5):
        with pytest.raises(ValueError, match="row 299 .*45000.* is not a date"):
            fitted([*times[:-1], serial])
