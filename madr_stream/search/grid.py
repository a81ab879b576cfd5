"""The settings that a search tries."""

from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

from ..errors import ParameterError

MOST_SETTINGS = 100_000
GAMMA_FACTORS = (1 / 16, 1 / 4, 1.0, 4.0)

Setting = dict[str, Any]


def expand_grid(grid: Any) -> list[Setting]:
    """The settings of a dict of lists, or of a list of such dicts, in the order of GridSearchCV."""
    settings: list[Setting] = []
    for part in [grid] if isinstance(grid, Mapping) else grid:
        if not isinstance(part, Mapping) or not all(isinstance(name, str) for name in part):
            raise ParameterError(f"param_grid must map parameters' names to lists of values, not {part!r}")
        names = sorted(part)
        for name in names:
            values = part[name]
            if isinstance(values, str) or not isinstance(values, Iterable) or not len(list(values)):
                raise ParameterError(f"param_grid needs a list of values for {name}, not {values!r}")
        for values in product(*(part[name] for name in names)):
            settings.append(dict(zip(names, values, strict=True)))
            if len(settings) > MOST_SETTINGS:
                raise ParameterError(f"param_grid has more than {MOST_SETTINGS:,} settings")
    if not settings:
        raise ParameterError("param_grid is empty")
    return settings


def default_grid(wide: bool, gamma: float | None) -> list[Setting]:
    """Strengths of the whole loss, in mixes of the squares and the tube. `gamma` is a kernel's "scale".

    The losses are sums over the rows, so one range serves any number of rows.
    """
    gammas: list[Setting] = [{}]
    if gamma is not None:
        strengths, mixes = [0.1, 1.0, 10.0, 100.0, 1000.0], [(0.0, 1.0), (2.0, 0.5)]
        gammas = [{"gamma": float(f"{gamma * factor:.3g}")} for factor in GAMMA_FACTORS]
    elif wide:  # strong losses overfit wide data, and are slow to fit
        strengths, mixes = [2.0**power for power in range(-5, 3)], [(0.0, 1.0), (2.0, 0.5)]
    else:
        strengths, mixes = [4.0**power for power in range(-4, 6)], [(0.0, 1.0), (1.0, 0.5), (2.0, 0.125)]
    return [
        {"C": tube * strength, "lambda1": squares * strength, "lambda2": squares * strength, **kernel}
        for kernel, strength, (tube, squares) in product(gammas, strengths, mixes)
    ]
