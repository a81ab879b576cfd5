"""nu-MADR regression."""

from dataclasses import dataclass
from typing import Any

from ..errors import ParameterError
from ..fit.settings import FitSettings
from ..model.model import Model
from ..model.targets import require_one_target
from ..objective import Loss
from ..passes.local import Passes
from .base import Estimator
from .parameters import NON_NEGATIVE, SHARE, number, parameter, public
from .prediction import passes_for


@public
@dataclass(eq=False, repr=False)
class MADRRegressor(Estimator):
    """Support vector regression that finds its own tube, and also minimises the residuals' spread.

    On scaled data, with residuals r and row weights s, it minimises

        (|w|^2 + b^2) / 2 + sum s [2 lambda1 (r - mean r)^2 + lambda2 r^2 + C (nu eps + max(0, |r| - eps))]

    If `C`, `lambda1` and `lambda2` are all None and `scale` is not "none", the fit is automatic: the data
    chooses them, and rows with wild values are skipped.

    Attributes
    ----------
    lambda1_ : float
        The `lambda1` that was used, strength included.
    lambda2_ : float
        The same for `lambda2`.
    """

    kind = "madr"
    _TAKES_MANY_TARGETS = True
    _USUAL = {"C": 1.0, "lambda1": 0.5, "lambda2": 0.5}

    C: float | None = parameter(
        None, NON_NEGATIVE.or_none(), "the weight of the tube's loss (from the data, or 1)"
    )
    nu: float = parameter(0.5, SHARE, "the share of rows outside the tube")
    epsilon: float | None = parameter(
        None, NON_NEGATIVE.or_none(), "a fixed half-width, in the target's units"
    )
    lambda1: float | None = parameter(
        None, number("a number").or_none(), "the weight of the residuals' variance (from the data, or 0.5)"
    )
    lambda2: float | None = parameter(
        None, NON_NEGATIVE.or_none(), "the weight of the residuals' mean square (from the data, or 0.5)"
    )

    def leave_one_out(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, client: Any = None
    ) -> dict[str, float | None]:
        """Estimate the leave-one-out error, with no further fit.

        Parameters
        ----------
        X : array, sparse matrix, data frame, path, list of paths, Dataset or iterable of chunks
            The training rows, given again.
        y : array of shape (n_rows,), optional
            The target, unless X brings its own.
        sample_weight : array of shape (n_rows,) or float, optional
            The rows' weights. A weight of 2 counts as two copies of the row.
        client : dask.distributed.Client, optional
            A cluster, whose workers read the paths or Dask arrays.

        Returns
        -------
        dict
            "loo_rmse", "loo_mae" and "loo_r2" are estimates. "loo_rmse_bound" and "loo_mae_bound" are
            proved upper bounds for a certified fit whose tube is not learned, and None for others.
        """
        model = self._fitted_model()
        with passes_for(model, self._resources(), X, y, sample_weight, True, client) as passes:
            return left_out_scores(passes, model)

    def _losses(self, **terms: float) -> list[Loss]:
        C, lambda1, lambda2 = terms.values()
        if lambda1 < -lambda2 / 2:
            raise ParameterError(f"lambda1 must be at least -lambda2/2 = {-lambda2 / 2:g}, not {lambda1}")
        if not (C or lambda1 or lambda2):
            raise ParameterError("C, lambda1 and lambda2 cannot all be zero")
        return [Loss.madr(C, self.nu, self.epsilon, lambda1, lambda2)]

    def _has_free_mix(self) -> bool:
        return self.epsilon is None and self.nu == MADRRegressor.nu

    def _level(self) -> float | None:
        return 1 - self.nu if self.epsilon is None else None


def left_out_scores(passes: Passes, model: Model) -> dict[str, float | None]:
    """`passes` are over the model's training rows."""
    from ..search.leave_one_out import leave_one_out

    require_one_target(max(model.n_targets, passes.shape.n_targets), "leave-one-out", "use cross-validation")
    if model.link:
        raise ParameterError(
            "leave-one-out has no figures in the units of a --log-target model; score it on other rows"
        )
    if model.splines:
        raise ParameterError(
            "this model's splines were chosen from the targets, so no row can be left out of them; "
            "score it on other rows, or by cross-validation"
        )
    if model.schema.encoder and model.schema.encoder.effect_sizes():
        raise ParameterError(
            "this kernel model holds its categories' effects on the target, from which no row can be left "
            "out; score it on other rows, or by cross-validation"
        )
    return leave_one_out(passes, model, settings_of(model))


def settings_of(model: Model) -> FitSettings:
    """The settings that fit this model again, with nothing left to choose."""
    parameters: dict[str, Any] = model.parameters | (model.summary.chosen or {})
    kind = model.summary.kinds[0]["parameters"] if parameters["kernel"] == "auto" else {}
    return MADRRegressor(**{**parameters, **kind, "strength": None})._settings()
