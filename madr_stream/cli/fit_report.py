"""What the commands print about a fit."""

from typing import Any

from ..data import ReadOptions
from ..model.model import Model
from .report import Lines, counted, figure


def fit_facts(model: Model) -> dict[str, Any]:
    names = ("passes", "objective", "duality_gap", "converged", "epsilon", "methods", "stop", "plan")
    summary = {name: getattr(model.summary, name) for name in names}
    summary |= {"skipped": model.summary.skipped, "chosen": model.summary.chosen}
    return {"kind": model.kind, "solver": model.parameters["solver"], **summary}


def fit_lines(model: Model) -> Lines:
    summary, kernel, settings = model.summary, model.features.kernel, model.parameters
    form = (
        f"{kernel.name} kernel on {counted(kernel.landmarks.n_rows, 'landmark')}"
        if kernel
        else model.kernel_name
    )
    methods = ", then ".join(summary.methods) or settings["solver"]
    yield "fit", f"{model.kind}, {form}, {counted(summary.passes, 'pass', 'passes')} of {methods}"
    if summary.chosen:
        weights = " ".join(f"{name}={figure(value)}" for name, value in summary.chosen.items())
        given = all(
            settings.get(name) == value for name, value in summary.chosen.items() if name != "outliers"
        )
        yield "loss" if given else "chosen", weights
    if link := model.link:
        shift = f" + {link.shift:.6g}" * bool(link.shift)
        yield (
            "fitted to",
            f"log(target{shift}), with a factor of {link.factor:.4g} so that predictions add up",
        )
    yield "objective", summary.objective
    if summary.duality_gap is not None:
        verdict = "certified within" if summary.converged else "NOT within"
        yield "duality gap", f"{summary.duality_gap:.2g}, {verdict} tol {settings['tol']:g}"
    yield "epsilon", None if model.kind == "tpisvr" else summary.epsilon
    yield "intervals", describe_band(model)


def holdout_lines(scores: dict[str, Any] | None, options: ReadOptions) -> Lines:
    if options.groups in options.drop:
        yield "groups", f"{options.groups!r}, which is not a feature"
    if scores:
        which = f"whole groups of {options.groups!r}" if options.groups else "at random"
        which = f"the latest by {options.time!r}" if options.time else which
        yield "held out", f"{counted(scores['rows'], 'row')}, {which}"
        errors = f"RMSE {scores['rmse']:.6g}, MAE {scores['mae']:.6g}, R2 {scores['r2']:.4f}"
        yield "holdout", f"{errors}, {scores['coverage']:.1%} within the intervals"


def describe_band(model: Model) -> str:
    """What the model's intervals are; if they are not calibrated, also the option that does it."""
    if coverage := model.parameters["coverage"]:
        return f"calibrated to cover {100 * coverage:g}% of rows"
    tube = "the tube, +- epsilon in the logarithm" if model.link else "the tube, prediction +- epsilon"
    band = tube if model.kind == "madr" else "the model's lower and upper sides"
    level = model.band.level
    share = "with no stated level" if level is None else f"aimed at {100 * level:g}% of the training rows"
    return f"{band}, {share}; to calibrate them for new rows, train with --coverage 0.9"
