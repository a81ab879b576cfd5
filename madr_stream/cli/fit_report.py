"""What the commands print about a fit."""

from typing import Any

from ..data import ReadOptions
from ..features.splines import HATS, LEVELS
from ..features.variables import combined_columns, variables_of
from ..model.model import Model
from .console import say
from .options import flag
from .report import Lines, counted, figure, show_table
from .targets import target_facts


def fit_facts(model: Model) -> dict[str, Any]:
    names = ("passes", "objective", "duality_gap", "converged", "epsilon", "methods", "stop", "plan")
    summary = {name: getattr(model.summary, name) for name in names}
    summary |= {name: getattr(model.summary, name) for name in ("skipped", "chosen", "near_copy_groups")}
    summary |= {
        "kernel": model.kernel_name,
        "splines": _spline_form(model),
        "kinds": model.summary.kinds or None,
    }
    summary |= {"targets": target_facts(model)} if model.by_target else {}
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
    if counts := _spline_form(model):
        nouns = {"lines": "straight line", "curves": "curve", "categories": "category", "pairs": "pair"}
        parts = [
            counted(counts[name], noun, name * (name == "categories"))
            for name, noun in nouns.items()
            if counts[name]
        ]
        yield "splines", f"{', '.join(parts)}, in {counted(counts['features'], 'feature')}"
    if summary.chosen and not model.by_target:
        weights = " ".join(f"{name}={figure(value)}" for name, value in summary.chosen.items())
        given = all(
            settings.get(name) == value for name, value in summary.chosen.items() if name != "outliers"
        )
        yield "loss" if given else "chosen", weights
    if count := summary.near_copy_groups:
        yield "near-copies", f"the rows form about {count:,} groups, and the model is chosen for new groups"
    if link := model.link:
        shift = f" + {link.shift:.6g}" * bool(link.shift)
        yield (
            "fitted to",
            f"log(target{shift}), with a factor of {link.factor:.4g} so that predictions add up",
        )
    yield "objective", None if model.by_target else summary.objective
    if summary.duality_gap is not None:
        bound = "at most " * bool(model.by_target)
        verdict = "certified within" if summary.converged else "NOT within"
        yield (
            "duality gap",
            f"{bound}{summary.duality_gap:.2g}, {verdict} tol {settings['tol']:g}",
        )
    yield "epsilon", None if model.kind == "tpisvr" else summary.epsilon
    yield "intervals", describe_band(model)


def show_kinds(model: Model) -> None:
    """What `--kernel auto` compared."""
    if not (kinds := model.summary.kinds):
        return
    options = [
        " ".join(f"{flag(name)} {value}" for name, value in each["parameters"].items()) for each in kinds
    ]
    if "rmse" in kinds[0]:
        say("\nThe kinds of model, compared on held-out rows of a sample:")
        titles = {
            "rmse": "RMSE",
            "rmse_of_two_folds": "with a second fold",
            "rmse_of_latest_rows": "latest rows",
        }
        titles = {key: title for key, title in titles.items() if any(key in each for each in kinds)}
        rows = [("  kind", *titles.values(), "trained on", "")]
        for kind, each in zip(options, kinds, strict=True):
            scores = (f"{each[key]:.6g}" if key in each else "-" for key in titles)
            verdict = f"refused: {each['refused']}" if "refused" in each else "chosen" * (each is kinds[0])
            rows.append(
                (f"  {kind}", *scores, counted(each["rows"], "row") if "rows" in each else "-", verdict)
            )
        show_table(rows)
    else:
        say("\nThere were too few rows to compare the kinds of model.")
    say(f"To train this kind directly, replace --kernel auto with {options[0]}")


def _spline_form(model: Model) -> dict[str, int] | None:
    """How many columns have each kind of effect of their own, and how many pairs of columns have one."""
    if (splines := model.splines) is None:
        return None
    columns = [each.column for each in variables_of(model.schema)]
    singles = [term.bases[0] for term in splines.terms if len(term.bases) == 1]
    curves, keyed = (
        {columns[each.variable] for each in singles if each.kind == kind} for kind in (HATS, LEVELS)
    )
    lines = {columns[line.variable] for line in splines.lines}
    return {
        "lines": len(lines - curves - keyed),
        "curves": len(curves | (keyed & lines)),  # a time with an effect for each date or hour is one
        "categories": len(keyed - lines - curves),
        "pairs": sum(len(each) == 2 for each in combined_columns(model.schema, splines)),
        "features": splines.n_features,
    }


def holdout_lines(scores: dict[str, Any] | None, options: ReadOptions) -> Lines:
    if options.groups in options.drop:
        yield "groups", f"{options.groups!r}, which is not a feature"
    if scores:
        which = f"whole groups of {options.groups!r}" if options.groups else "at random"
        which = f"the latest by {options.time!r}" if options.time else which
        yield "held out", f"{counted(scores['rows'], 'row')}, {which}"
        errors = f"RMSE {scores['rmse']:.6g}, MAE {scores['mae']:.6g}, R2 {scores['r2']:.4f}"
        yield (
            "holdout means" if "targets" in scores else "holdout",
            f"{errors}, {scores['coverage']:.1%} within the intervals",
        )


def describe_band(model: Model) -> str:
    """What the model's intervals are; if they are not calibrated, also the option that does it."""
    if coverage := model.parameters["coverage"]:
        return f"calibrated to cover {100 * coverage:g}% of rows"
    tube = "the tube, +- epsilon in the logarithm" if model.link else "the tube, prediction +- epsilon"
    band = tube if model.kind == "madr" else "the model's lower and upper sides"
    level = model.band.level
    share = "with no stated level" if level is None else f"aimed at {100 * level:g}% of the training rows"
    return f"{band}, {share}; to calibrate them for new rows, train with --coverage 0.9"
