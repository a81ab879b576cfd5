"""Held-out rows are scored, and reach nothing in the model."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import TimeSeriesSplit

from madr_stream import MADRRegressorCV, load_model, open_dataset
from tests.table_helpers import shops


def by_day(n=1500):
    return shops(n).assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(n) * 7 % 50, "D"))


@pytest.mark.parametrize(
    "command",
    [
        "train",
        "train --log-target --coverage 0.8",
        "train --kernel rbf --gamma scale --n-components 40",
        "tune --grid C=0.1,1 --cv 2",
    ],
)
def test_the_latest_rows_leave_no_trace(cli, command):
    frame = by_day().astype({"staff": float})
    late = frame.day >= "2024-02-10"
    words = f"{command} a.csv --target sales --time day --holdout 0.2 --json"
    frame.to_csv("a.csv", index=False, date_format="%d/%m/%Y %H:%M")
    facts, model = cli(words), load_model("a.madr")
    assert (facts["rows"], facts["holdout"]["rows"]) == (1200, 300)
    pd.read_csv("a.csv", keep_default_na=False)[late].to_csv("late.csv", index=False)
    scores = cli("evaluate a.madr late.csv --json --missing fill")
    assert facts["holdout"] == pytest.approx({name: scores[name] for name in facts["holdout"]})

    frame.loc[late, ["city", "area", "staff", "sales"]] = "Atlantis", 1e7, np.nan, 1e9
    frame.to_csv("a.csv", index=False, date_format="%d/%m/%Y %H:%M")
    assert cli(words)["holdout"]["rmse"] > 1e8
    other = load_model("a.madr")
    assert other.model_.schema == model.model_.schema
    assert b"Atlantis" not in Path("a.madr").read_bytes()
    early = pd.read_csv("a.csv", keep_default_na=False)[~late][:40]
    np.testing.assert_allclose(other.predict_interval(early), model.predict_interval(early), rtol=1e-7)


def test_a_random_holdout_keeps_copies_together(cli):
    assert cli("train data.h5 --holdout 0.25 --json")["holdout"]["rows"] == 75
    assert "60 rows, at random" in cli("tune data.csv --holdout 0.2 --grid C=1,2").out
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 91))).add_prefix("x")
    pd.concat([noise] * 4).to_csv("copies.csv", index=False)
    holdout = cli("train copies.csv --holdout 0.2 -C 10 --json")["holdout"]
    assert holdout["rows"] == 80
    assert holdout["r2"] < 0.1


@pytest.mark.parametrize("option, rows", [("--time month", 30), ("--groups month", 20), ("--groups two", 50)])
def test_uneven_periods_and_groups_come_near_the_share(cli, option, rows):
    months = np.repeat(["2024-10", "2023-12", "2024-9"], [30, 50, 20])
    pd.DataFrame({"month": months, "two": months == "2023-12", "y": range(100)}).to_csv("m.csv", index=False)
    assert cli(f"train m.csv {option} --holdout 0.1 --json")["holdout"]["rows"] == rows


def patients():
    """The target is each patient's own, and the features give the patient away."""
    random = np.random.default_rng(0)
    who = random.integers(40, size=1200)
    frame = pd.DataFrame({"who": who, "street": [f"street {k}" for k in who], "x": random.normal(size=1200)})
    return frame.assign(y=random.normal(size=40)[who])


@pytest.mark.parametrize("kernel", ["", "--kernel rbf --gamma scale --n-components 50"])
def test_groups_stay_together(cli, kernel):
    frame = patients()
    frame.assign(who=[f"{k:0{1 + i % 3}}" for i, k in enumerate(frame.who)]).to_csv("p.csv", index=False)
    assert cli(f"tune p.csv --grid C=1 {kernel} --json")["best_score"] > 0.7
    facts = cli(f"tune p.csv --grid C=1 {kernel} --groups who --holdout 0.25 --json")
    assert max(facts["best_score"], facts["holdout"]["r2"]) < 0.1
    assert abs(facts["holdout"]["rows"] - 300) < 30
    assert list(load_model("p.madr").feature_names_in_) == ["street", "x"]


def test_groups_and_time_in_python():
    frame, search = patients(), MADRRegressorCV({"C": [1.0]}, cv=3)
    assert search.fit(frame[["street", "x"]], frame.y, groups=frame.street).best_score_ < 0.1
    assert search.fit(open_dataset(frame, target="y", groups="who")).best_score_ < 0.1
    frame["when"] = np.arange(1200.0)
    expected = MADRRegressorCV({"C": [1.0]}, cv=TimeSeriesSplit(3)).fit(frame.drop(columns="y"), frame.y)
    search.fit(open_dataset(frame.sample(frac=1, random_state=0), target="y", time="when"))
    for name in ("split0_test_score", "split2_test_score"):
        assert search.cv_results_[name] == pytest.approx(expected.cv_results_[name], abs=1e-3)


@pytest.mark.parametrize(
    "command, code, message",
    [
        ("train p.csv --groups who", 2, "without --holdout"),
        ("train p.csv --holdout 1", 2, "between 0 and 1"),
        ("tune p.csv --groups who --time x", 2, "not by both"),
        ("tune p.csv --groups who --cv loo", 2, "their own folds"),
        ("tune p.csv --groups who --cv 41", 1, "41 groups in 'who', but has 40"),
        ("tune p.csv --groups nobody", 1, "lacks the column 'nobody'"),
        ("tune p.csv --time street", 1, "holds neither"),
        ("tune data.h5 --time x", 2, "--time needs a table"),
    ],
)
def test_what_cannot_be_split_is_refused(cli, command, code, message):
    patients().to_csv("p.csv", index=False)
    assert message in cli(command, code=code).err


@pytest.mark.parametrize("option", ["--time", "--groups"])
def test_rows_are_not_split_by_the_last_of_several_columns(cli, option):
    assert (
        "one column, not by 'age', 'rooms'"
        in cli(f"train data.csv --holdout 0.2 {option} age,rooms", code=2).err
    )
