"""The options of the commands that train. They come from the estimators' fields."""

from collections.abc import Mapping, Sequence
from dataclasses import Field, fields
from typing import Any

from ..errors import ParameterError
from ..estimators.loading import ESTIMATORS, Estimator
from ..estimators.parameters import RESOURCES
from ..model.arrays import KERNELS
from .console import Parser
from .options import Arguments, add_parameter, flag

# A parameter that acts only with certain values of another.
_NEEDS = {
    "gamma": ("kernel", KERNELS),
    "gamma_factor": ("kernel", KERNELS),
    "smoothness": ("kernel", ("matern",)),
    "n_components": ("kernel", (*KERNELS, "auto")),
    "interactions": ("kernel", ("spline", "auto")),
    "degree": ("kernel", ("poly",)),
    "coef0": ("kernel", ("poly",)),
    "tol": ("solver", ("dcd",)),
}


def add_parameters(parser: Parser, only: type[Estimator] | None = None) -> None:
    """--model, and an option for each parameter of any model; or just the options of one estimator."""
    estimators = {"": only} if only else ESTIMATORS
    owners: dict[str, dict[str, Field[Any]]] = {}
    for kind, estimator in estimators.items():
        for each in fields(estimator):
            if each.metadata["command_line"] and each.name not in RESOURCES:
                owners.setdefault(each.name, {})[kind] = each
    common = {each.name for each in fields(Estimator)}
    own, shared = parser.add_argument_group("the model"), parser.add_argument_group("every model")
    if not only:
        own.add_argument(
            "--model", choices=list(ESTIMATORS), default="madr", help="what to fit (default: madr)"
        )
    for name, by_kind in owners.items():
        add_parameter(shared if name in common else own, name, by_kind, list(estimators))
    parser.set_defaults(parameter_names=[*owners, *RESOURCES])


def chosen_parameters(arguments: Arguments) -> dict[str, Any]:
    """The parameters that were given, for the class `ESTIMATORS[arguments.model]`."""
    given = {name: getattr(arguments, name) for name in arguments.parameter_names if name in arguments}
    if "model" in arguments:
        known = {each.name for each in fields(ESTIMATORS[arguments.model])}
        if foreign := [flag(name) for name in given if name not in known]:
            raise ParameterError(f"--model {arguments.model} has no option {' or '.join(foreign)}")
    grid = dict(getattr(arguments, "grid", None) or ())
    _refuse_ignored({name: [value] for name, value in given.items()} | grid)
    return given


def _refuse_ignored(values: Mapping[str, Sequence[Any]]) -> None:
    """Refuse options that would have no effect. `values` lists each one's value, or those of its grid."""
    for name, (other, needed) in _NEEDS.items():
        if name in values and not set(values.get(other, [getattr(Estimator, other)])) & set(needed):
            choices = " or ".join(f"{flag(other)} {value}" for value in needed)
            raise ParameterError(f"{flag(name)} has no effect without {choices}; use that, or leave it out")
    if "gamma_factor" in values and not any(isinstance(each, str) for each in values.get("gamma", [""])):
        raise ParameterError(
            "--gamma-factor has no effect on a --gamma that is given in numbers; leave it out"
        )
    if "nu" in values and "epsilon" in values:
        raise ParameterError("--nu has no effect with --epsilon, which fixes the tube; leave one of them out")
