"""Several targets, from each kind of input to each kind of output, under their names."""

import pickle

import anndata
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import GridSearchCV, KFold

from madr_stream import DataError, MADRRegressor, MADRRegressorCV, TwinSVR, load_model, open_dataset
from tests.fit.test_targets import rows

X, Y = rows(200, 3, 3)
NAMES = ["up", "down", "left"]
FRAME = pd.DataFrame(np.c_[Y[:, 2], X, Y[:, :2]], columns=["left", "p", "q", "r", "up", "down"])


@pytest.fixture(scope="module")
def expected():
    return MADRRegressor(C=1).fit(X, Y).predict(X)


def write(kind, path):
    """Gives the target's option, and the names that a model gets."""
    if kind in ("csv", "parquet", "feather"):
        getattr(FRAME, f"to_{kind}")(path, **({"index": False} if kind == "csv" else {}))
        return "up,down,left", NAMES
    if kind == "bare.csv":
        FRAME.to_csv(path, index=False, header=False)
        return ["column5", "column6", "column1"], ["column5", "column6", "column1"]
    if kind.endswith("h5ad"):
        data = anndata.AnnData(X)
        data.obsm["protein"] = FRAME[NAMES].set_index(data.obs_names) if kind == "frame.h5ad" else Y
        data.write_h5ad(path)
        return "obsm/protein", NAMES if kind == "frame.h5ad" else ["y0", "y1", "y2"]
    with h5py.File(path, "w") as file:
        file.update({"X": X, "y": Y} if kind == "h5" else {"X": X, **FRAME[NAMES]})
    return (None, ["y0", "y1", "y2"]) if kind == "h5" else (NAMES, NAMES)


@pytest.mark.parametrize(
    "kind", ["csv", "bare.csv", "parquet", "feather", "h5", "vectors.h5", "h5ad", "frame.h5ad"]
)
def test_files(kind, tmp_path, expected):
    target, names = write(kind, path := tmp_path / f"data.{kind}")
    with open_dataset(path, target=target) as data:
        model = MADRRegressor(C=1).fit(data)
    assert model.target_names_.tolist() == names
    np.testing.assert_allclose(model.predict(path), expected, 1e-7)
    assert model.score(path) == pytest.approx(model.score(X, Y))


INPUTS = {
    "frames": lambda: (FRAME[["p", "q", "r"]], FRAME[NAMES]),
    "polars": lambda: (X, pl.from_pandas(FRAME[NAMES])),
    "columns of a frame": lambda: (open_dataset(FRAME, target=NAMES),),
    "a query": lambda: (open_dataset(pl.from_pandas(FRAME).lazy(), target=NAMES),),
    "codes for gaps": lambda: (open_dataset(FRAME, target=NAMES, missing_values=-999),),
    "chunks": lambda: ([(X[:90], FRAME[NAMES][:90]), (X[90:], FRAME[NAMES][90:])],),
    "Dask": lambda: (da.from_array(X, 70), FRAME[NAMES]),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_objects(kind, expected):
    model = MADRRegressor(C=1).fit(*INPUTS[kind]())
    assert model.target_names_.tolist() == NAMES
    np.testing.assert_allclose(model.predict(X), expected, 1e-7)


@pytest.mark.parametrize("settings", [{}, {"kernel": "rbf", "gamma": "scale", "n_components": 40}], ids=str)
def test_a_raw_table_and_all_that_a_model_gives(settings, tmp_path):
    table = FRAME.assign(
        city=np.resize(list("abc"), 200), up=FRAME.up + FRAME.up.std() * np.resize([0, 3, 9], 200)
    )
    table.to_csv(path := tmp_path / "table.csv", index=False)
    columns = table.drop(columns=NAMES)
    with open_dataset(path, target="up,down,left") as data:
        model = MADRRegressor(C=1, coverage=0.8, **settings).fit(data)
    alone = MADRRegressor(C=1, coverage=0.8, **settings).fit(columns, table.up)
    ours, own = model.evaluate(path)["targets"]["up"], alone.evaluate(columns, table.up)
    assert all(ours[name] == pytest.approx(own[name], rel=0.03) for name in ("rmse", "mae", "mean_width"))
    bands = model.predict_interval(path)
    assert bands.shape == (200, 3, 2) and model.feature_importances_.shape == (4,)
    assert model.predict(columns.iloc[0].to_dict()) == pytest.approx(model.predict(path)[:1])
    np.testing.assert_allclose(
        np.concatenate(list(model.predict_chunks([columns[:0], columns], True))), bands
    )
    model.save(tmp_path / "model.madr")
    for copy in (load_model(tmp_path / "model.madr"), pickle.loads(pickle.dumps(model))):
        assert (copy.predict_interval(path) == bands).all() and copy.target_names_.tolist() == NAMES
        assert (copy.C_ == model.C_).all() and (copy.duality_gap_ == model.duality_gap_).all()


def test_targets_are_matched_by_name_or_counted():
    model = MADRRegressor().fit(X, FRAME[NAMES])
    assert model.evaluate(X, FRAME[NAMES[::-1]]) == model.evaluate(X, Y)
    assert model.evaluate(X, FRAME[NAMES[::-1]].rename(columns=str.upper)) == model.evaluate(X, Y)
    with pytest.raises(DataError, match="has the targets 'up2', 'down2', 'left2', but the model"):
        model.score(X, FRAME[NAMES].add_suffix("2"))
    with pytest.raises(DataError, match="lacks the column 'left'"):
        model.score(X, FRAME[NAMES[:2]])
    with pytest.raises(DataError, match="in the same order"):
        model.score(open_dataset(FRAME, target=NAMES[::-1]))
    with pytest.raises(DataError, match="the model has 3 targets, but the data gives 1"):
        model.score(X, Y[:, 0])
    with pytest.raises(DataError, match="the model has 1 target, but the data gives 3"):
        MADRRegressor().fit(X, Y[:, 0]).score(X, Y)
    with pytest.raises(DataError, match="chunk 1 has 2 targets"):
        MADRRegressor().fit([(X, Y), (X, Y[:, :2])])


def test_targets_without_a_header_match_by_number_or_else_by_position(tmp_path):
    np.savetxt(path := tmp_path / "d.csv", np.c_[X, Y], delimiter=",")
    model = MADRRegressor().fit(open_dataset(path, target="column4,column5,column6"))
    assert model.score(open_dataset(path, target="column6,column5,column4")) == model.score(path)
    assert model.score(X, FRAME[NAMES]) == pytest.approx(model.score(path))


def test_commands_refuse_an_absent_target_and_a_store_as_output(cli, tmp_path):
    MADRRegressor().fit(open_dataset(FRAME, target=NAMES)).save(model := tmp_path / "m.madr")
    FRAME.drop(columns="down").to_csv(data := tmp_path / "d.csv", index=False)
    assert "all of the model's targets, 'up', 'down', 'left'" in cli(f"evaluate {model} {data}", code=1).err
    assert "cannot be written as .zarr" in cli(f"predict {model} {data} -o {tmp_path}/p.zarr", code=2).err


def test_what_takes_one_target_says_so(tmp_path):
    fitted = MADRRegressor().fit(X, Y)
    refused = {
        "TwinSVR": TwinSVR().fit,
        'kernel="spline"': MADRRegressor(kernel="spline").fit,
        'kernel="auto"': MADRRegressorCV(kernel="auto").fit,
        "log_target": MADRRegressor(log_target=True).fit,
        "checkpoint": MADRRegressor(checkpoint=tmp_path / "state").fit,
        "partial_fit": MADRRegressor().partial_fit,
        "partial_fit ": lambda X, Y: fitted.partial_fit(X, Y[:, 0]),
        "leave-one-out": fitted.leave_one_out,
        'cv="loo"': MADRRegressorCV(cv="loo").fit,
    }
    for name, call in refused.items():
        with pytest.raises(ValueError, match=f"{name.strip()} is for one target, and here there are 3"):
            call(X, Y)


def test_a_search_scores_as_scikit_learn_does():
    grid, folds = {"C": [0, 1], "strength": [0.002, "auto"]}, KFold(3)
    ours = MADRRegressorCV(grid, folds, tol=1e-7).fit(X, Y)
    peer = GridSearchCV(MADRRegressor(tol=1e-7), grid, cv=folds).fit(X, Y)
    np.testing.assert_allclose(
        ours.cv_results_["mean_test_score"], peer.cv_results_["mean_test_score"], atol=2e-3
    )
    assert ours.best_params_["strength"] == "auto" and ours.coef_.shape == (3, 3)


@pytest.mark.parametrize("settings", [{}, {"kernel": "rbf", "gamma": "scale", "n_components": 20}], ids=str)
def test_the_default_grid_leaves_each_target_its_strength_and_its_rows(settings):
    gappy = FRAME[NAMES].assign(down=FRAME.down.mask(FRAME.index < 30))
    search = MADRRegressorCV(cv=2, **settings).fit(pd.DataFrame(X), gappy)
    assert len(set(search.lambda2_)) == 3 and search.best_score_ == pytest.approx(search.score(X, Y), abs=0.2)


def test_commands(cli):
    FRAME.rename(columns={"down": "=a,b"}).to_csv("many.csv", index=False)
    names, given = ["up", "=a,b", "left"], ["--target", "up", "--target", "=a,b", "--target", "left"]
    facts = cli("train many.csv -o m.madr --holdout 0.2 --json", *given)
    assert list(facts["targets"]) == list(facts["holdout"]["targets"]) == names and facts["converged"]
    assert "3 targets: up, =a,b, left" in cli("info m.madr").out
    model = load_model("m.madr")
    predictions, bands = model.predict(X), model.predict_interval(X)
    assert cli("evaluate m.madr many.csv --json")["r2"] == pytest.approx(model.score(X, Y))
    assert "means over the targets" in cli("evaluate m.madr many.csv").out

    assert "apostrophe" in cli("predict m.madr many.csv -o out.csv").err
    assert list(written := pd.read_csv("out.csv")) == ["up", "'=a,b", "left"]
    np.testing.assert_allclose(written, predictions)
    cli("predict m.madr many.csv -o out.parquet --interval --keep up")
    assert list(written := pd.read_parquet("out.parquet"))[:4] == [
        "up",
        "up_prediction",
        "up_lower",
        "up_upper",
    ]
    np.testing.assert_allclose(written["left_upper"], bands[:, 2, 1])
    cli("predict m.madr many.csv -o out.npy --interval")
    np.testing.assert_allclose(np.load("out.npy")[..., 1:], bands)
    cli("predict m.madr many.csv -o out.h5 --interval")
    with h5py.File("out.h5") as file:
        assert file["targets"].asstr()[:].tolist() == names
        np.testing.assert_allclose(file["lower"], bands[..., 0])

    cli("convert many.csv -o many.h5", *given)
    assert cli("info many.h5 --json")["target_names"] == names
    assert cli("evaluate m.madr many.h5 --json")["r2"] == pytest.approx(model.score(X, Y))
    assert "left" in cli("tune many.h5 -o t.madr --cv 2 --grid C=0,1").out

    assert "choose with --target among 'up'" in cli("export m.madr -o m.sql", code=2).err
    assert cli("export m.madr -o m.sql --target left --json")["columns"] == ["p", "q", "r"]
    assert "update is for one target" in cli("update m.madr many.csv -o n.madr", code=2).err


def test_a_file_of_targets_replaces_those_beside_the_features(tmp_path, expected):
    write("h5", path := tmp_path / "data.h5")
    for y in (Y[:, 1], Y[:, 1:]):
        np.save(tmp_path / "y.npy", y)
        with open_dataset(path, target=tmp_path / "y.npy") as data:
            found = MADRRegressor(C=1).fit(data).predict(X)
        assert (
            found.shape == y.shape and np.std(found.reshape(200, -1)[:, 0] - expected[:, 1]) < 0.01 * y.std()
        )


@pytest.mark.parametrize("in_table", [True, False])
def test_a_level_that_only_one_target_s_rows_have(in_table):
    table = FRAME.assign(city=np.resize(list("ab"), 200), up=FRAME.up.mask(FRAME.index < 50))
    table.loc[:49, "city"] = "c"
    data = (
        open_dataset(table, target=NAMES)
        if in_table
        else open_dataset(table.drop(columns=NAMES), target=table[NAMES])
    )
    model = MADRRegressor().fit(data)
    column = model.get_feature_names_out().tolist().index("city=c")
    assert model.coef_[0, column] == 0 != model.coef_[1, column]


def test_a_target_that_begins_with_gaps_is_found_again(tmp_path):
    FRAME.assign(up=FRAME.up.mask(FRAME.index < 150)).to_csv(path := tmp_path / "late.csv", index=False)
    model = MADRRegressor().fit(X_named := FRAME[["p", "q", "r"]], FRAME[NAMES])
    own = model.evaluate(X_named[150:], Y[150:])["targets"]["up"]
    assert model.evaluate(path)["targets"]["up"] == pytest.approx(own)
