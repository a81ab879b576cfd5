"""What all the estimators do: fitting, prediction and saving."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from ..automatic.wild import WildRows
from ..data import Dataset, Schema
from ..data.chunk import Array
from ..errors import DataError
from ..fit.checkpoint import Checkpoint
from ..fit.run import fit_model
from ..fit.screening import warn_of_wild_rows
from ..fit.settings import FitSettings
from ..model.file import save_model
from ..model.importance import importances
from ..model.log_target import balanced
from ..model.metrics import Scoring
from ..model.model import Model
from ..model.targets import loss_weights, target_names
from ..passes.cluster import open_data
from ..plan.planner import Plan
from ..progress import Monitor, ProgressBar
from ..system.output import Path
from .compatibility import feature_names_out, not_fitted
from .configured import Configured
from .convergence import warn_if_not_converged
from .migration import install_stand_ins
from .prediction import passes_for, predict_all, predict_few, predict_lazily
from .training_rows import ALL_ROWS, TrainingRows

if TYPE_CHECKING:
    from ..online.stream import Stream
    from .first_rows import FirstRows

install_stand_ins()

_FITTED = frozenset(
    "model_ coef_ intercept_ epsilon_ objective_ duality_gap_ converged_ n_passes_ n_skipped_ "  # noqa: SIM905
    "kernel_ gamma_ outliers_ C_ lambda1_ lambda2_ width_penalty_".split()
)


@dataclass(kw_only=True, eq=False, repr=False)
class Estimator(Configured):
    """The base of the public classes.

    With several targets, `coef_` has a row for each, and `intercept_`, `epsilon_`, `objective_`,
    `duality_gap_` and the loss's weights have an entry for each. `converged_` speaks for all.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,)
        A linear model's coefficients, in the units of the data and the order of `get_feature_names_out`.
        Absent with a kernel.
    intercept_ : float
        A linear model's intercept. Absent with a kernel.
    epsilon_ : float or None
        The tube's half-width, in the target's units.
    objective_ : float or None
        The objective over all rows, in scaled units. None if it was not computed.
    duality_gap_ : float or None
        A proved bound on the share by which `objective_` exceeds the optimum.
    converged_ : bool or None
        Whether that gap is within `tol`.
    n_passes_ : int
        The solver's passes over the data.
    C_ : float
        The `C` that was used, strength included. The loss's other weights are given likewise.
    kernel_ : str
        The kernel that was used, which with `kernel="auto"` is the one that was chosen.
    gamma_ : float or ndarray
        The kernel's metric, in a form that `gamma` takes. Absent from linear and spline models.
    outliers_ : str
        "skip" or "keep": what rows with wild values got.
    n_skipped_ : int
        The training rows that were skipped, for wild or for missing values.
    feature_importances_ : ndarray of shape (n_features,)
        How much each column moves the predictions, before any encoding. They sum to 1.
    n_features_in_ : int
        The number of columns, before any encoding.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names. Absent if the data had none.
    target_names_ : ndarray of shape (n_targets,)
        The names of several targets, which are y0, y1, ... if the data had none. Absent with one.
    model_ : object
        The fitted state, which `save` writes. Its contents are internal.
    kind : str
        The model's name in its file and on the command line.
    """

    # The state of `partial_fit`. It is not a parameter, so it is not annotated.
    _stream = cast("Stream | FirstRows | None", None)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None, *, client: Any = None) -> Self:
        """Fit the model, within `memory` however many rows there are.

        Parameters
        ----------
        X : array, sparse matrix, data frame, path, list of paths, Dataset or iterable of chunks
            The training rows. A chunk is (X, y) or (X, y, weights).
        y : array of shape (n_rows,) or (n_rows, n_targets), optional
            The target, unless X brings its own. Only `MADRRegressor` takes several.
        sample_weight : array of shape (n_rows,) or float, optional
            The rows' weights. A weight of 2 counts as two copies of the row.
        client : dask.distributed.Client, optional
            A cluster, whose workers read the paths or Dask arrays.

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
        WildValueWarning
            If rows are skipped for wild values.
        """
        self._settings()  # bad settings are refused before any data is read
        with (
            ProgressBar() if self.verbose else Monitor() as monitor,
            open_data(X, y, sample_weight, self._resources(), client) as dataset,
        ):
            self._fit_dataset(dataset, monitor)
        warn_if_not_converged(self.model_)
        return self

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Add these rows to all that the model has seen. The model is updated when it is next used.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_rows, n_features)
            The new rows. The caller may reuse their memory afterwards.
        y : array of shape (n_rows,)
            Their targets.
        sample_weight : array of shape (n_rows,) or float, optional
            Their weights.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If the rows are invalid, `coverage` is set, or `scale` or the kernel has changed. The model
            is then left as it was.
        """
        if y is None:
            raise DataError("partial_fit requires y to be passed, but the target y is None")
        from .streaming import stream_with

        stream = stream_with(self, X, y, sample_weight)
        if stream and (stream is not self._stream or "model_" in vars(self)):
            self._reset(stream.schema)
            self._stream = stream
        return self

    def _fit_dataset(
        self, dataset: Dataset, monitor: Monitor, plan: Plan | None = None, rows: TrainingRows = ALL_ROWS
    ) -> Self:
        self._require_suits(dataset.n_targets)
        settings, checkpoint = self._settings(), None
        if self.checkpoint is not None:
            identity = {"model": self.kind, **settings.parameters}
            checkpoint = Checkpoint(self.checkpoint, identity, settings.features.seed, dataset.files)
        if self.kernel == "auto":
            from .kinds import fit_best_kind

            return self._adopt(fit_best_kind(self, dataset, monitor, rows, checkpoint))
        return self._adopt(self._fit_kind(settings, dataset, monitor, plan, rows, checkpoint))

    def _fit_kind(
        self,
        settings: FitSettings,
        dataset: Dataset,
        monitor: Monitor,
        plan: Plan | None,
        rows: TrainingRows,
        checkpoint: Checkpoint | None,
    ) -> Model:
        """With a kernel other than "auto"."""
        start = getattr(self, "model_", None) if self.warm_start else None
        dataset.reuse()
        monitor.begin(dataset.n_rows)
        skipped: list[WildRows] = []

        def warn(wild: WildRows) -> None:
            skipped.append(wild)
            if link and wild.column == schema.n_features:
                wild = replace(wild, value=float(np.exp(wild.value) - link.shift))
            warn_of_wild_rows(wild, dataset.locate(wild.row), schema)

        rows = rows.for_kernel(self.kernel)
        settings = settings.with_seed(checkpoint.seed) if checkpoint else settings
        with rows.passes(dataset, self._resources(), settings, monitor.rows_done) as (passes, schema, link):
            model = fit_model(passes, schema, settings, monitor, start, checkpoint, plan, warn)
            if link:
                tame = passes.viewed(skipped[0].fences) if skipped else passes
                model = replace(model, link=balanced(model, link, tame))
        return replace(model, summary=replace(model.summary, rows=model.summary.rows - rows.n_held))

    def _adopt(self, model: Model) -> Self:
        """Take this as the fitted model, and set the fitted attributes."""
        self._reset(model.schema)
        self._stream = None
        self._set_model(model)
        return self

    def predict(self, X: Any, *, client: Any = None) -> Array:
        """Predict the target.

        Parameters
        ----------
        X : array, sparse matrix, data frame, path, list of paths, Dataset, iterable of chunks or dict
            The rows, or as a dict one row. Named columns are matched to those of the fit by name.
        client : dask.distributed.Client, optional
            A cluster, whose workers read the paths or Dask arrays.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_targets)
            The predictions, as float64 and in row order.
        """
        return self._predict(X, False, client)

    def predict_interval(self, X: Any, *, client: Any = None) -> Array:
        """Predict the model's band, which is calibrated if `coverage` was set.

        Parameters
        ----------
        X : array, sparse matrix, data frame, path, list of paths, Dataset or iterable of chunks
            The rows. Named columns are matched to those of the fit by name.
        client : dask.distributed.Client, optional
            A cluster, whose workers read the paths or Dask arrays.

        Returns
        -------
        ndarray of shape (n_rows, 2) or (n_rows, n_targets, 2)
            The lower and the upper bound of each row.
        """
        return self._predict(X, True, client)

    def predict_chunks(self, X: Any, interval: bool = False, *, client: Any = None) -> Iterator[Array]:
        """Predict lazily, in row order.

        Parameters
        ----------
        X : array, sparse matrix, data frame, path, list of paths, Dataset or iterable of chunks
            The rows. An iterable need not end.
        interval : bool, default False
            Whether to give the bounds of `predict_interval` instead.
        client : dask.distributed.Client, optional
            A cluster, whose workers read the paths or Dask arrays.

        Yields
        ------
        ndarray of shape (n,) or (n, 2)
            One for each chunk of an iterable, or for each run of rows of other input. Several targets are a
            further axis, as in `predict_interval`.
        """
        return predict_lazily(self._fitted_model(), self._resources(), X, interval, client)

    def evaluate(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, client: Any = None
    ) -> dict[str, Any]:
        """Compute all scores in one pass.

        Parameters
        ----------
        X : array, sparse matrix, data frame, path, list of paths, Dataset or iterable of chunks
            The rows. Named columns are matched to those of the fit by name.
        y : array of shape (n_rows,), optional
            The target, unless X brings its own.
        sample_weight : array of shape (n_rows,) or float, optional
            The rows' weights. A weight of 2 counts as two copies of the row.
        client : dask.distributed.Client, optional
            A cluster, whose workers read the paths or Dask arrays.

        Returns
        -------
        dict
            The scores that `madr-stream evaluate` prints, such as "rmse", "mae" and "r2". If a table had any,
            also the cells that were "filled" and those with "new_levels", by column. Several targets' scores
            are averaged, and "targets" has each one's own, by name.
        """
        scoring = Scoring(self._fitted_model())
        with passes_for(scoring.model, self._resources(), X, y, sample_weight, True, client) as passes:
            return scoring.scores(passes.run([scoring])[0]) | passes.dataset.repairs()

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, *, client: Any = None) -> float:
        """Compute the coefficient of determination.

        Parameters
        ----------
        X : array, sparse matrix, data frame, path, list of paths, Dataset or iterable of chunks
            The rows. Named columns are matched to those of the fit by name.
        y : array of shape (n_rows,), optional
            The target, unless X brings its own.
        sample_weight : array of shape (n_rows,) or float, optional
            The rows' weights. A weight of 2 counts as two copies of the row.
        client : dask.distributed.Client, optional
            A cluster, whose workers read the paths or Dask arrays.

        Returns
        -------
        float
            R squared, or its mean over several targets.
        """
        return self.evaluate(X, y, sample_weight, client=client)["r2"]

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Name the features that the model makes of the columns, such as "city=Oslo".

        Parameters
        ----------
        input_features : array of str, optional
            Names for columns that had none. If they had, it must be `feature_names_in_`.

        Returns
        -------
        ndarray of str objects
            One for each entry of a linear model's `coef_`.
        """
        known = self._stream if self.kernel != "auto" else None  # the form of a table follows the kind
        return feature_names_out((known or self._fitted_model()).schema, input_features)

    def save(self, path: Path) -> None:
        """Write the model to an HDF5 file for `load_model`, whole or not at all.

        Parameters
        ----------
        path : str or path-like
            The file. It holds no training rows other than a kernel's landmarks.
        """
        save_model(self._described_model(), path)

    @property
    def feature_importances_(self) -> Array:
        """How much each column moves the predictions. They are computed when they are asked for."""
        return importances(self._described_model())

    def __getstate__(self) -> dict[str, Any]:
        from .pickling import get_state

        return get_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from .pickling import set_state

        set_state(self, state)

    def __sklearn_is_fitted__(self) -> bool:
        return self._stream is not None or "model_" in vars(self)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """After `partial_fit`, the first access to a fitted attribute solves for the model."""
            if name in _FITTED and "model_" not in vars(self):
                self._fitted_model()
            return object.__getattribute__(self, name)

    def _fitted_model(self) -> Model:
        if "model_" not in vars(self):
            if self._stream is None:
                raise not_fitted(f"this {type(self).__name__} is not fitted yet; call fit first")
            self._set_model(self._stream.model())
            warn_if_not_converged(self.model_)
        return self.model_

    def _described_model(self) -> Model:
        """With its training rows' statistics, which a stream's model may lack."""
        model = self._fitted_model()
        return self._stream.described(model) if self._stream else model

    def _predict(self, X: Any, interval: bool, client: Any) -> Array:
        model = self._fitted_model()
        few = None if client else predict_few(model, X, interval)
        return predict_all(model, self._resources(), X, interval, client) if few is None else few

    def _reset(self, schema: Schema) -> None:
        """Drop the fitted attributes, and set those that describe the columns."""
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        columns = schema.raw_columns()
        self.n_features_in_ = columns.n_features
        if columns.feature_names:
            self.feature_names_in_ = np.array(columns.feature_names, object)

    def _set_model(self, model: Model) -> None:
        summary = model.summary
        self.objective_: Any = summary.objective
        self.duality_gap_: Any = summary.duality_gap
        self.epsilon_: Any = summary.epsilon
        self.converged_, self.n_passes_ = summary.converged, summary.passes
        self.n_skipped_ = summary.skipped
        if figures := model.by_target:
            self.objective_, self.duality_gap_ = figures.get("objective"), figures.get("duality_gap")
            self.epsilon_ = figures["epsilon"]
            self.target_names_ = np.array(target_names(model.schema, model.n_targets), object)
        chosen = summary.chosen or {**self._terms(model.parameters), "outliers": "keep"}
        vars(self).update({f"{name}_": value for name, value in (chosen | loss_weights(model)).items()})
        self.kernel_ = model.kernel_name
        if model.is_linear:
            self.coef_, self.intercept_ = model.prediction.coef, model.prediction.intercept
        elif model.features.kernel:
            self.gamma_ = copy.copy(model.features.kernel.gamma)
        self.model_ = model  # last, so that another thread that sees it sees the rest
