"""nu-MADR regression with its settings chosen by cross-validation."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from ..data import Dataset
from ..data.formats.memory.order import require_fixed_order
from ..errors import ConvergenceWarning, ParameterError
from ..fit.settings import FeatureSettings
from ..model.targets import require_one_target
from ..plan.planner import Plan
from ..progress import Monitor
from ..search.folds import FOLD_KINDS, MOST_FOLDS, Fold, listed_folds, make_folds
from ..search.grid import MOST_EXTENSIONS, Setting, beyond_edges, default_grid, expand_grid
from ..search.splines import SPLINE_MIXES
from ..search.splits import Blocks
from ..search.targets import with_own_strengths
from ..search.validation import Validation
from .base import Estimator
from .kinds import compare_kinds
from .madr import MADRRegressor
from .parameters import COUNT, Rule, one_of, parameter, public
from .search_rows import GroupRows, SearchRows
from .training_rows import ALL_ROWS, TrainingRows

# scikit-learn's name of a score: the metric, and the sign that makes higher better.
SCORINGS = {
    "r2": ("r2", 1),
    "neg_root_mean_squared_error": ("rmse", -1),
    "neg_mean_absolute_error": ("mae", -1),
}

_GRID = Rule(
    "a dict of lists of values, or a list of such dicts",
    lambda value: value is None or isinstance(value, Mapping | list | tuple),
    str,
)


def _is_cv(value: Any) -> bool:
    if isinstance(value, str):
        return value == "loo"
    if COUNT.accepts(value):
        return 2 <= value <= MOST_FOLDS
    return hasattr(value, "split") or isinstance(value, Iterable)


def _is_splitter(cv: Any) -> bool:
    return hasattr(cv, "split") and not isinstance(cv, str)


_CV = Rule(
    f'a number of folds from 2 to {MOST_FOLDS:,} or "loo" (or, in Python, a splitter or a list of splits)',
    _is_cv,
    lambda text: text if text == "loo" else int(text),
)


@dataclass(eq=False, repr=False)
class _Search(Estimator):
    """A base class only so that these two come first among the positional parameters."""

    param_grid: Any = parameter(None, _GRID, "the settings to try", command_line=False)
    cv: Any = parameter(5, _CV, "the number of folds, or loo for the leave-one-out estimate")


@dataclass(frozen=True)
class _Candidates:
    """Makes the estimator for a setting of the grid."""

    common: dict[str, Any]  # the values of the parameters that a setting does not name
    kinds: tuple[dict[str, Any], ...] = ()  # as `Summary.kinds`, if any setting has kernel="auto"

    def is_auto(self, setting: Setting) -> bool:
        return (self.common | setting)["kernel"] == "auto"

    def __call__(self, setting: Setting) -> MADRRegressor:
        if self.kinds and self.is_auto(setting):
            kind = self.kinds[0]["parameters"]
            setting = kind | setting | {"kernel": kind["kernel"]}
        return MADRRegressor(**self.common).set_params(**setting)


@public
@dataclass(eq=False, repr=False)
class MADRRegressorCV(MADRRegressor, _Search):
    """MADRRegressor with the best setting of a grid, whose fits all share their passes over the data.

    A parameter that the grid does not name keeps the value given here. After `fit` it predicts as
    `best_estimator_`, which is also what `save` writes. Several targets get the setting with the best mean
    score. The default grid then has `strength="auto"`, so that each has its own strength.

    Attributes
    ----------
    best_estimator_ : MADRRegressor
        The best setting, fitted to all rows.
    best_params_ : dict
        That setting.
    best_score_ : float
        Its mean held-out score.
    best_index_ : int
        Its position in `cv_results_`.
    cv_results_ : dict
        Each setting's parameters and scores, laid out as in scikit-learn's GridSearchCV.
    n_splits_ : int
        The number of folds, or 1 for leave-one-out.
    """

    folds: str = parameter(
        "hash", one_of(*FOLD_KINDS), "how rows are dealt to folds; forward is for time series"
    )
    scoring: str = parameter("r2", one_of(*SCORINGS), "the held-out score that picks the setting")

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, groups: Any = None, **more: Any) -> Self:
        """Search the grid, then fit the best setting to all rows.

        Parameters
        ----------
        X : array, sparse matrix, data frame, path, list of paths, Dataset or iterable of chunks
            The training rows. A chunk is (X, y) or (X, y, weights).
        y : array of shape (n_rows,), optional
            The target, unless X brings its own.
        sample_weight : array of shape (n_rows,) or float, optional
            The rows' weights. A weight of 2 counts as two copies of the row.
        groups : array of shape (n_rows,), optional
            The rows' groups, which folds then keep together. A splitter as `cv` gets them instead.
        **more
            `client`, as for `MADRRegressor.fit`.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the data or a parameter is invalid, or `memory` is too small.

        Warns
        -----
        ConvergenceWarning
            If the fit stops with a duality gap above `tol`.
        """
        if groups is not None and not (COUNT.accepts(self.cv) or _is_splitter(self.cv)):
            raise ParameterError("groups needs a number of folds as cv, or a splitter such as GroupKFold")
        if groups is not None:
            require_fixed_order("groups", X, groups)
        self._labels = y, groups
        try:
            return super().fit(X, y, sample_weight, **more)
        finally:
            del self._labels

    def _fit_dataset(
        self,
        dataset: Dataset,
        monitor: Monitor,
        plan: Plan | None = None,
        rows: TrainingRows = ALL_ROWS,
        fixed: Iterable[str] = (),
    ) -> Self:
        """`fixed` names parameters that the default grid must leave alone, even at their defaults."""
        own = self._settings()
        seed = own.features.seed
        common = {each.name: getattr(self, each.name) for each in fields(MADRRegressor)}
        candidate = _Candidates(common | {"random_state": seed, "outliers": own.outliers})
        grid, blocks = self._given_grid(), rows.blocks or self._blocks(dataset, seed)
        folds = self._make_folds(dataset.n_rows, seed, blocks)
        dealt = not blocks and self.folds == "hash" and (COUNT.accepts(self.cv) or isinstance(self.cv, str))
        for setting in grid or [{}]:
            candidate(setting)._require_suits(dataset.n_targets)
        if not folds:
            require_one_target(dataset.n_targets, 'cv="loo"', "give a number of folds")
        if any(map(candidate.is_auto, grid or [{}])):
            raced = replace(rows, blocks=blocks or self._runs(dataset))
            candidate = replace(candidate, kinds=compare_kinds(candidate({}), dataset, monitor, raced))

        def validate(more: list[Setting]) -> Validation:
            monitor.settings_added(len(more))
            return searched.validate(
                [candidate(each)._settings() for each in more], folds, monitor.settings_done
            )

        features = [candidate(setting)._settings().features for setting in grid or [{}]]
        dataset.reuse()
        monitor.begin(dataset.n_rows)
        with ExitStack() as exits:
            searched = SearchRows(
                dataset, self._resources(), rows, own, features, dealt, monitor.rows_done, exits
            )
            if not folds and (cause := _against_leave_one_out(searched.first.has_copies, features)):
                warnings.warn(f"{cause}; using 5 folds", stacklevel=2)
                folds = make_folds("hash", 5, dataset.n_rows, seed)
            grid = grid or self._default_grid(searched.first, candidate, dataset.n_targets, fixed)
            grid, validation = self._search(grid, validate)

        results = _results(grid, validation, self.scoring)
        best = int(np.argmin(results["rank_test_score"]))
        monitor.begin(dataset.n_rows)
        estimator = candidate(grid[best])
        rows = rows if self.coverage is None else searched.first.as_searched(estimator.kernel)
        model = estimator._fit_dataset(dataset, monitor, plan, rows).model_
        if candidate.is_auto(grid[best]):
            estimator._adopt(replace(model, summary=replace(model.summary, kinds=candidate.kinds)))
        self._adopt(estimator.model_)
        self.cv_results_, self.n_splits_ = results, len(folds) or 1
        self.best_index_, self.best_params_, self.best_estimator_ = best, grid[best], estimator
        self.best_score_ = float(results["mean_test_score"][best])
        return self

    def _search(
        self, grid: list[Setting], validate: Callable[[list[Setting]], Validation]
    ) -> tuple[list[Setting], Validation]:
        """Score the grid. A default one is extended while the best setting lies at its edge."""
        validation, (metric, _) = validate(grid), SCORINGS[self.scoring]
        for _ in range(MOST_EXTENSIONS if self.param_grid is None else 0):
            means = validation.scores[metric].mean(axis=1)
            if not (more := beyond_edges(grid, np.sqrt(np.abs(1 - means)) if metric == "r2" else means)):
                break
            grid, validation = grid + more, validation + validate(more)
        if unfinished := np.count_nonzero(~validation.finished):
            warnings.warn(
                f"{unfinished} of the search's {validation.finished.size} fits stopped short of tol, so "
                "their scores may be off; raise max_passes or memory, or lower C",
                ConvergenceWarning,
                stacklevel=3,
            )
        return grid, validation

    @property
    def partial_fit(self) -> Any:
        """Not available: use that of `best_estimator_`."""
        raise AttributeError("a search has no partial_fit; its best_estimator_ has")

    def _runs(self, dataset: Dataset) -> Blocks | None:
        """If the folds are runs of rows, the kinds are compared on the last rows."""
        return None if self.folds == "hash" else Blocks.in_order(dataset)

    def _blocks(self, dataset: Dataset, seed: int) -> Blocks | None:
        """The rows' blocks, if the folds go by groups or by time."""
        _, groups = getattr(self, "_labels", (None, None))
        if dataset.options.groups or dataset.options.time:
            if groups is not None:
                raise ParameterError("this data set has its own groups or time, so leave out groups")
            return Blocks.of_column(dataset, seed)
        return None if groups is None or _is_splitter(self.cv) else Blocks.of_labels(dataset, groups, seed)

    def _make_folds(self, n_rows: int, seed: int, blocks: Blocks | None) -> list[Fold]:
        if blocks:
            if not COUNT.accepts(self.cv) or self.folds != "hash":
                raise ParameterError("groups and time make their own folds; give cv a number, and no folds")
            return blocks.folds(int(self.cv))
        if COUNT.accepts(self.cv):
            return make_folds(self.folds, int(self.cv), n_rows, seed)
        if self.folds != "hash":
            raise ParameterError(f'folds="{self.folds}" needs a number as cv')
        if isinstance(self.cv, str):
            return []  # leave-one-out needs none
        if not hasattr(self.cv, "split"):
            return listed_folds(self.cv, n_rows)
        return listed_folds(self.cv.split(np.empty((n_rows, 0)), *getattr(self, "_labels", ())), n_rows)

    def _given_grid(self) -> list[Setting]:
        if self.param_grid is None:
            return []
        settings = expand_grid(self.param_grid)
        if named := {"outliers", "log_target"}.intersection(set().union(*settings)):
            raise ParameterError(
                f"param_grid cannot vary {min(named)}: all settings must be scored on the same targets"
            )
        # These choose the calibration rows, which must be held out from every setting.
        fixed = {"coverage"} if self.coverage is None else {"coverage", "random_state"}
        if named := fixed.intersection(set().union(*settings)):
            raise ParameterError(f"param_grid cannot vary {min(named)}: it chooses the calibration rows")
        return settings

    def _is_given(self, name: str, fixed: Iterable[str]) -> bool:
        return name in fixed or not np.array_equal(getattr(self, name), getattr(MADRRegressor, name))

    def _default_grid(
        self, rows: GroupRows, candidate: _Candidates, n_targets: int, fixed: Iterable[str]
    ) -> list[Setting]:
        """The grid that suits the data, less the parameters that the user has set."""
        if (features := candidate({})._settings().features).kernel == "spline":
            mixes = [candidate(mix)._settings() for mix in SPLINE_MIXES]
            whole = rows.splines.default_grid(rows.statistics, mixes, self._is_given("interactions", fixed))
        else:
            whole = default_grid(
                rows.of(features.kernel)[0], features, rows.statistics, self.gamma is not None
            )
        if n_targets > 1 and not any(self._is_given(name, fixed) for name in (*self._USUAL, "strength")):
            whole = with_own_strengths(whole)
        names = (each.name for each in fields(MADRRegressor))
        given = {name: getattr(self, name) for name in names if self._is_given(name, fixed)}
        if given.get("lambda1", 0) < 0:
            # It must keep lambda1 >= -lambda2 / 2.
            given["lambda2"] = self._terms(self.get_params())["lambda2"]
        settings = {
            tuple((name, value) for name, value in setting.items() if name not in given): None
            for setting in whole
            if any((setting | given)[name] for name in self._USUAL)
        }
        return [dict(setting) for setting in settings]


def _against_leave_one_out(has_copies: bool, features: Sequence[FeatureSettings]) -> str | None:
    if has_copies:
        return 'rows have copies, which cv="loo" would not leave out together'
    if any(each.kernel == "spline" for each in features):
        return 'the splines are chosen from rows that cv="loo" would score'
    if any(each.learns_metric for each in features):
        return 'the metric is learned from rows that cv="loo" would score, unless gamma is given'
    return None


def _results(settings: Sequence[Setting], validation: Validation, scoring: str) -> dict[str, Any]:
    results: dict[str, Any] = {"params": settings}
    for name in sorted(set().union(*settings)):
        values, absent = [each.get(name) for each in settings], [name not in each for each in settings]
        results[f"param_{name}"] = np.ma.masked_array(values, absent, object)
    metric, sign = SCORINGS[scoring]
    scores = sign * validation.scores[metric]
    results |= {f"split{fold}_test_score": column for fold, column in enumerate(scores.T)}
    for name, table in {"score": scores, **validation.scores}.items():
        results |= {f"mean_test_{name}": table.mean(axis=1), f"std_test_{name}": table.std(axis=1)}
    losses = -results["mean_test_score"]
    results["rank_test_score"] = 1 + np.searchsorted(np.sort(losses), losses)
    return results
