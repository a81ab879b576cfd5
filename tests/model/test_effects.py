"""The effects of a spline model: against functions whose ANOVA is known, in `info`, and as pictures."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from madr_stream import MADRRegressor, load_model
from madr_stream.data import Chunk
from madr_stream.errors import DataError
from madr_stream.model.anova import with_effects
from madr_stream.model.effects import effects_of
from madr_stream.model.model import Linear
from tests.table_helpers import shops


def fitted(X, y, **parameters):
    return MADRRegressor(kernel="spline", **parameters).fit(X, y)


def by_columns(model):
    return {effect.columns: effect for effect in effects_of(model)}


@pytest.fixture(scope="module")
def product():
    """6ab = 1.5 + 3(a - 1/2) + 3(b - 1/2) + 6(a - 1/2)(b - 1/2), and the last column has no effect."""
    random = np.random.default_rng(0)
    X = random.random((4000, 4))
    y = 6 * X[:, 0] * X[:, 1] + np.sin(2 * np.pi * X[:, 2]) + random.normal(0, 0.05, len(X))
    return fitted(X, y), X, y


def test_effects_and_importances_are_those_of_the_known_anova(product):
    effects, main, pair, wave = by_columns(product[0].model_), 3 / 12**0.5, 6 / 12, 0.5**0.5
    found = [effects[columns].deviation for columns in [(0,), (1,), (0, 1), (2,), (3,)]]
    assert found == pytest.approx([main, main, pair, wave, 0], abs=0.03)
    totals = np.array([np.hypot(main, pair), np.hypot(main, pair), wave, 0])
    assert product[0].feature_importances_ == pytest.approx(totals / totals.sum(), abs=0.01)
    (view,) = effects[2,].views
    assert view.means == pytest.approx(np.sin(2 * np.pi * view.axes[0].cells[:, 0]), abs=0.08)


def test_a_pair_is_purified_under_the_weighted_rows(product):
    """Where a > 1/2 and b < 1/2, 6ab has the slopes 1.5 and 4.5, whichever terms hold them."""
    model, X, _ = product
    weights = np.where((X[:, 0] > 0.5) & (X[:, 1] < 0.5), 1, 1e-9)
    effects = by_columns(with_effects(model.model_, replace(Chunk.dense(X), weights=weights)))
    found = [effects[columns].deviation for columns in [(0,), (1,), (0, 1)]]
    assert found == pytest.approx([1.5 / 48**0.5, 4.5 / 48**0.5, 6 / 48], abs=0.03)


def test_a_pair_of_dependent_columns_has_no_mean_given_either():
    random = np.random.default_rng(1)
    level = random.integers(4, size=4000)
    frame = pd.DataFrame({"kind": np.array(list("abcd"))[level], "x": random.random(4000) + level / 3})
    model = fitted(frame, y := (1 + level**2) * frame.x)
    effects = by_columns(model.model_)
    # The best additive function is a projection, and the pair is what it leaves.
    design = np.c_[np.eye(4)[level], np.vander(frame.x - 1, 12)]
    left = y - design @ np.linalg.lstsq(design, y, rcond=None)[0]
    assert effects[0, 1].deviation == pytest.approx(left.std(), rel=0.05)


def test_columns_that_cancel_share_what_is_left():
    random = np.random.default_rng(2)
    start, other = random.normal(0, 10, 1000), random.normal(size=1000)
    length = random.normal(size=1000)
    model = fitted(np.c_[start, start + length, other], length + 3 * other)
    effects = effects_of(model.model_)
    assert [effect.columns for effect in effects][0] == (2,) and model.feature_importances_.argmax() == 2
    assert by_columns(model.model_)[0,].opposite == (1,)
    assert np.hypot(effects[1].deviation, effects[2].deviation) == pytest.approx(1, abs=0.1)


def test_effects_follow_the_coefficients(product):
    model = product[0].model_
    doubled = replace(model, prediction=Linear(2 * model.prediction.coef, 0.0))
    before, after = by_columns(model)[2,], by_columns(doubled)[2,]
    assert after.deviation == pytest.approx(2 * before.deviation, rel=0.02)
    assert after.views[0].means == pytest.approx(2 * before.views[0].means, abs=0.06)
    with pytest.raises(DataError, match="train it again"):
        effects_of(replace(model, extras={}))


def test_importances_follow_partial_fit_and_are_saved(product, tmp_path):
    model, X, y = product
    model.save(tmp_path / "m.madr")
    load_model(tmp_path / "m.madr").partial_fit(X, y + 20 * X[:, 3]).save(tmp_path / "m.madr")
    model = load_model(tmp_path / "m.madr")
    assert by_columns(model.model_)[3,].deviation == pytest.approx(10 / 12**0.5, rel=0.1)
    assert model.feature_importances_.argmax() == 3


def test_a_pair_with_gaps_is_shown_by_them():
    x = np.random.default_rng(3).uniform(-1, 1, (2, 2000))
    frame = pd.DataFrame({"a": x[0], "b": np.where(x[1] > 0.5, np.nan, x[1])})
    (view,) = by_columns(fitted(frame, frame.a * frame.b.isna()).model_)[0, 1].views
    a = view.axes[0].cells[:, :1]
    assert view.means == pytest.approx(a * [-0.25, 0.75], abs=0.06)


def test_a_time_shows_its_weekdays_and_gaps_stand_apart():
    frame = shops(3000)
    y = frame.pop("sales") + 5 * frame.area.isna()
    effects = by_columns(fitted(frame, y).model_)
    weekdays = next(view for view in effects[5,].views if len(view.axes) == 1 and view.means.size == 7)
    assert weekdays.means - weekdays.means[0] == pytest.approx([0, 0, 0, 0, 0, 4, 4], abs=0.3)
    (area,) = effects[1,].views
    assert (area.shares[-1], area.means[-1]) == pytest.approx((0.1, 4.5), rel=0.2)


@pytest.mark.parametrize("n_rows", [2, 9, 60])
@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_few_rows_and_extreme_units(n_rows, unit, tmp_path):
    X = np.c_[np.arange(n_rows) * unit, np.ones(n_rows)]
    fitted(X, np.arange(n_rows) ** 2 / unit).save(tmp_path / "m.madr")
    assert load_model(tmp_path / "m.madr").feature_importances_ == pytest.approx([1, 0])
    assert fitted(X, np.ones(n_rows)).feature_importances_.sum() == pytest.approx(1)


def test_info_ranks_and_draws_in_the_users_words(cli):
    from matplotlib import rc_context

    frame = shops(1500).rename(columns={"staff": "$a^{$ " + "long " * 30, "sales": "$sales$"})
    frame["$sales$"] = np.exp(frame["$sales$"] / 20 + frame.open * (frame.area.fillna(50) - 50) / 50)
    frame.to_csv("shops.csv", index=False)
    printed = cli("train shops.csv --kernel spline --log-target").out
    assert re.search(r"splines +.*\d pairs?, in [\d,]+ features", printed) and "--kernel auto" not in printed
    facts = cli("info shops.madr --json --top 99")
    deviations = [each["deviation"] for each in facts["effects"]]
    assert deviations == sorted(deviations, reverse=True) and facts["coefficients"] is None
    assert ["area", "open"] in [each["columns"] for each in facts["effects"]]
    assert sum(each["importance"] for each in facts["importances"]) == pytest.approx(1)
    with rc_context({"svg.fonttype": "none"}):
        printed = cli("info shops.madr --top 6 --plot effects.svg").out
    assert re.search(r"area x open +[\d.]+%", printed) and "(key)" not in printed
    drawn = Path("effects.svg").read_text(encoding="utf-8")
    assert all(text in drawn for text in (">$sales$<", "$a^{$ long", ">Oslo<", ">Sat<", "missing (", "%<"))


def test_other_models_get_their_ranking_drawn(cli):
    assert "--kernel auto" in cli("train data.h5").out
    assert "--kernel auto" not in cli("train data.h5 --kernel linear").out
    cli("info data.madr --plot columns.png")
    assert Path("columns.png").read_bytes().startswith(b"\x89PNG")
    assert "is data" in cli("info data.csv --plot columns.png", code=2).err
    assert ".svg" in cli("info data.madr --plot columns.gif", code=2).err


def test_the_comparison_of_kinds_gives_options_that_repeat_the_winner(cli):
    printed = cli("train data.csv --kernel auto --n-components 30").out
    table = printed[printed.index("The kinds of model") :]
    assert table in cli("info data.madr").out
    kinds = cli("info data.madr --json")["kinds"]
    assert all(f"{each['rmse']:.6g}" in table for each in kinds) and len(kinds) > 2
    options = table.split("auto with ")[1]
    cli(f"train data.csv -o again.madr {options}" + " --n-components 30" * ("--gamma" in options))
    frame = pd.read_csv("data.csv")
    assert load_model("again.madr").predict(frame) == pytest.approx(load_model("data.madr").predict(frame))


def test_the_hours_do_not_show_the_days_on_which_their_rows_fell():
    random = np.random.default_rng(0)
    days, hours = random.integers(0, 100, 3000), random.integers(0, 24, 3000)
    times = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(24 * days + hours, "h"))
    y = random.normal(0, 20, 100)[days] + np.sin(2 * np.pi * hours / 24) + random.normal(0, 0.1, 3000)
    times[:100], y[:100] = pd.NaT, 30
    (effect,) = effects_of(fitted(pd.DataFrame({"t": times}), y).model_)
    (view,) = (view for view in effect.views if view.means.shape == (24,))
    assert view.means - view.means.mean() == pytest.approx(np.sin(2 * np.pi * np.arange(24) / 24), abs=0.15)
