"""How a parameter is declared: once, for the Python classes and the command line alike."""

import inspect
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np

from ..errors import ParameterError

T = TypeVar("T", bound=type)


@dataclass(frozen=True)
class Rule:
    """The values that a parameter may take."""

    expected: str
    accepts: Callable[[Any], bool]
    parse: Callable[[str], Any]  # from the command line; may raise ValueError
    choices: Sequence[str] | None = None

    def or_none(self) -> "Rule":
        return replace(self, accepts=lambda value: value is None or self.accepts(value))


def number(expected: str, within: Callable[[Any], bool] = lambda _: True) -> Rule:
    return Rule(expected, lambda value: _is(value, Real) and math.isfinite(value) and within(value), float)


def integer(expected: str, within: Callable[[Any], bool]) -> Rule:
    return Rule(expected, lambda value: _is(value, Integral) and within(value), int)


def one_of(*choices: str) -> Rule:
    expected = " or ".join(f'"{choice}"' for choice in choices)
    return Rule(expected, lambda value: isinstance(value, str) and value in choices, str, choices)


def _is(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


NON_NEGATIVE = number("a number of at least 0", lambda value: value >= 0)
POSITIVE = number("a number above 0", lambda value: value > 0)
SHARE = number("a number above 0 and at most 1", lambda value: 0 < value <= 1)
FRACTION = number("a number between 0 and 1", lambda value: 0 < value < 1)
COUNT = integer("a whole number of at least 1", lambda value: value >= 1)
FLAG = Rule("True or False", lambda value: isinstance(value, Integral | np.bool_), bool)

# Commands that need no estimator take these too, and start sooner without importing one.
_SIZE = Rule('a size such as "512MB"', lambda value: isinstance(value, str | Real), str)
_THREADS = integer("a whole number other than 0", lambda value: value != 0).or_none()
RESOURCES = {
    "memory": ("1GB", _SIZE, "the cap on working memory"),
    "n_jobs": (-1, _THREADS, "threads; -1 means one for each core"),
}


def positive_or(word: str) -> Rule:
    return Rule(
        f'"{word}" or a number above 0',
        lambda value: value == word if isinstance(value, str) else POSITIVE.accepts(value),
        lambda text: text if text == word else float(text),
    )


def _is_metric(value: Any) -> bool:
    try:
        array = np.asarray(value)
    except ValueError:  # ragged
        return False
    if array.dtype.kind not in "iuf" or array.ndim not in (1, 2) or not np.isfinite(array).all():
        return False
    if array.ndim == 1 or not array.size:
        return bool(array.any() and array.min() >= 0)
    size = np.abs(array).max()
    symmetric = len(array) == len(array.T) and np.abs(array - array.T).max() <= 1e-6 * size
    return bool(symmetric and array.diagonal().min() >= 0 and np.linalg.eigvalsh(array)[0] > -1e-6 * size)


_GAMMA_WORDS = "learn", "learn-full", "scale"


def _parse_gamma(text: str) -> Any:
    if text in _GAMMA_WORDS:
        return text
    return [float(each) for each in text.split(",")] if "," in text else float(text)


GAMMA = Rule(
    '"learn", "learn-full", "scale", a number above 0, a number of at least 0 for each column, '
    "or a positive semidefinite matrix",
    lambda value: (
        value in _GAMMA_WORDS if isinstance(value, str) else POSITIVE.accepts(value) or _is_metric(value)
    ),
    _parse_gamma,
).or_none()


def _is_pairs(value: Any) -> bool:
    def is_pair(pair: Any) -> bool:
        sound = isinstance(pair, list | tuple | np.ndarray) and len(pair) == 2
        return sound and all(isinstance(each, str) or _is(each, Integral) for each in pair)

    return isinstance(value, list | tuple) and all(map(is_pair, value))


def _parse_interactions(text: str) -> Any:
    if text.startswith("[["):
        return json.loads(text)
    return [pair.split(":") for pair in text.split(",")] if ":" in text else int(text)


INTERACTIONS = Rule(
    'a whole number of at least 0, or pairs of columns such as [("a", "b")] (as an option, a:b,a:c)',
    lambda value: value >= 0 if _is(value, Integral) else _is_pairs(value),
    _parse_interactions,
)


def parameter(default: Any, rule: Rule, help: str, command_line: bool = True) -> Any:
    """A dataclass field. Its metadata has `rule`, `help` and `command_line`."""
    return field(default=default, metadata={"rule": rule, "help": help, "command_line": command_line})


def public(cls: T) -> T:
    """Publish an estimator: pickles name it as `madr_stream.Name`, and its docstring gets its parameters.

    The Attributes section starts with that of its base class.
    """
    heading, lines = "\n\nAttributes\n----------", ["", "", "Parameters", "----------"]
    for each in sorted(fields(cls), key=lambda each: bool(each.kw_only)):
        choices, help = each.metadata["rule"].choices, each.metadata["help"]
        kind = "{" + ", ".join(map(repr, choices)) + "}" if choices else inspect.formatannotation(each.type)
        lines += [f"{each.name} : {kind}, default {each.default!r}", f"    {help[0].upper()}{help[1:]}."]
    text, _, own = inspect.cleandoc(cls.__doc__ or "").partition(heading)
    inherited = inspect.cleandoc(cls.__mro__[1].__doc__ or "").partition(heading)[2]
    cls.__doc__, cls.__module__ = text + "\n".join(lines) + heading + inherited + own, "madr_stream"
    return cls


def check_parameters(estimator: Any) -> None:
    for each in fields(estimator):
        rule, value = each.metadata["rule"], getattr(estimator, each.name)
        if not rule.accepts(value):
            raise ParameterError(f"{each.name} must be {rule.expected}, not {value!r}")
