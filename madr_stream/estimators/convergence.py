"""What the user is told of a fit that ends without its certificate."""

import warnings

import numpy as np

from ..errors import ConvergenceWarning
from ..model.model import Model
from ..model.targets import of_target, target_names
from ..solvers.state import Stop


def warn_if_not_converged(model: Model) -> None:
    if model.summary.converged is False:
        warnings.warn(shortfall(model), ConvergenceWarning, stacklevel=3)


def shortfall(model: Model) -> str:
    """The gap that was reached, and a remedy. Of several targets, the worst one's."""
    if model.by_target:
        names = target_names(model.schema, model.n_targets)
        short = np.flatnonzero(~model.by_target["converged"])
        worst = int(short[model.by_target["duality_gap"][short].argmax()])
        others = f" (the worst of {len(short):,} that fell short)" * (len(short) > 1)
        return f"for the target {names[worst]!r}{others}, {shortfall(of_target(model, worst))}"
    summary, tol = model.summary, model.parameters["tol"]
    stopped = f"the fit stopped after {summary.passes} passes with a duality gap of {summary.duality_gap:.2g}"
    if summary.duality_gap is not None and summary.duality_gap <= tol:
        remedy = 'skip those with --outliers skip (outliers="skip")'
        if (summary.chosen or {}).get("outliers") == "skip":
            remedy = "correct or remove the rows with the most extreme targets"
        return (
            f"{stopped}, which says too little of the ordinary rows, as a few wild ones dominate the "
            f"objective; {remedy}"
        )
    remedy = "max_passes" if summary.stop == Stop.MAX_PASSES else "tol"
    return f"{stopped}, above tol={tol:g}; raise {remedy} or memory, or lower C"
