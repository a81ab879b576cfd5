"""A model as plain data, a JSON description and named arrays, and the checks that such data must pass."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import numpy as np

from .._core.checks import check_indices
from ..data import Chunk, Schema
from ..data.chunk import Array
from ..features.mapping import FeatureMap
from ..features.splines import Splines
from .model import Band, Linear, LogLink, Model, Summary

KINDS = ("madr", "tsvr", "tpisvr", "pinsvr")
KERNELS = ("rbf", "matern", "poly")
SMOOTHNESSES = (0.5, 1.5, 2.5)
MAX_DEGREE = 20
_BAND_FUNCTIONS = ("half_gap", "below", "above")
_BAND_NUMBERS = {"floor": float, "factor": float}
_BAND_SETTINGS = {**_BAND_NUMBERS, "level": float | None}
_NEEDED_FIGURES = {"epsilon", "passes", "skipped", "strength", "tube"}
_KERNEL_SETTINGS = {"name": str, "degree": int, "coef0": float}
# The commands' reports read these. The estimators check all parameters against their own rules.
_REPORTED_PARAMETERS = {"solver": str, "tol": float, "coverage": float | None}


def to_arrays(model: Model) -> tuple[dict[str, Any], dict[str, Array]]:
    """Take a model apart.

    Returns
    -------
    description : dict
        All that is not an array.
    arrays : dict of str to ndarray
        Named as in docs/model-file.md. They are the model's own, not copies.
    """
    band, kernel = model.band, model.features.kernel
    functions = {"prediction": model.prediction, **{name: getattr(band, name) for name in _BAND_FUNCTIONS}}
    description: dict[str, Any] = {
        "kind": model.kind,
        "parameters": model.parameters,
        "schema": model.schema.to_dict(),
        "summary": asdict(model.summary),
        "intercepts": {name: function.intercept for name, function in functions.items()},
        "band": {name: getattr(band, name) for name in _BAND_SETTINGS},
        "kernel": kernel and {name: getattr(kernel, name) for name in (*_KERNEL_SETTINGS, "smoothness")},
    }
    if model.splines:
        description["splines"] = asdict(model.splines)
    if model.link:
        description["link"] = asdict(model.link)
    arrays = {f"coef/{name}": function.coef for name, function in functions.items()}
    if model.by_target:
        numbers = {f"intercept/{name}": each for name, each in description.pop("intercepts").items()}
        numbers |= {f"band/{name}": description["band"].pop(name) for name in _BAND_NUMBERS}
        arrays |= {name: np.broadcast_to(each, model.n_targets) for name, each in numbers.items()}
        arrays |= {f"targets/{name}": each for name, each in model.by_target.items()}
        description["targets"] = model.n_targets
    arrays["offsets"] = model.features.offsets
    arrays |= {f"extras/{name}": array for name, array in model.extras.items()}
    if kernel:
        if np.ndim(kernel.gamma):
            arrays["kernel/gamma"] = np.asarray(kernel.gamma)
        else:
            description["kernel"]["gamma"] = kernel.gamma
        arrays |= {f"kernel/{name}": getattr(kernel, name) for name in ("centre", "multiplier")}
        arrays |= {
            f"kernel/{name}": getattr(kernel.landmarks, name) for name in ("values", "indices", "indptr")
        }
    return description, {name: array for name, array in arrays.items() if array is not None}


def from_arrays(description: Mapping[str, Any], arrays: Mapping[str, Array]) -> Model:
    """The inverse of `to_arrays`. It checks all that compiled code trusts, and that numbers are finite.

    Raises
    ------
    KeyError, TypeError, ValueError
        If a part is absent, has the wrong type, or has a value that no model has.
    """
    kind, parameters, unread = description["kind"], description["parameters"], _Arrays(arrays)
    _require(kind in KINDS, f"its kind is {kind!r}, not one of {', '.join(KINDS)}")
    _settings(parameters, _REPORTED_PARAMETERS)
    schema = _record(Schema, vars(Schema.from_dict(description["schema"])))
    d, names = schema.n_features, schema.feature_names
    _require(d > 0 and (names is None or len(names) == d), f"its columns' names do not fit {d} features")
    fills = schema.fills or ()
    _require(len(fills) in (0, d) and all(map(math.isfinite, fills)), "its values for gaps are malformed")

    kernel = None if description["kernel"] is None else _kernel(description["kernel"], unread, d)
    splines = Splines.from_dict(description["splines"]) if "splines" in description else None
    _require(not splines or (splines.n_variables == d and not kernel), "its splines do not fit its columns")
    size = kernel.landmarks.n_rows if kernel else splines.n_features if splines else d
    by_target = unread.under("targets/")
    prediction, band = _functions(description, unread, size)
    if count := np.size(prediction.intercept) * ("targets" in description):
        _require(len(schema.targets) in (0, count), f"its targets' names do not fit {count}")
        _require(by_target.keys() >= _NEEDED_FIGURES, "it lacks some of its targets' figures")
    for name, array in by_target.items():
        _require(count and array.shape == (count,), f"targets/{name} has shape {array.shape}, not {(count,)}")
    features = FeatureMap(unread.optional("offsets", (d,)), kernel)
    extras = unread.under("extras/")
    _require(not unread, f"it has arrays that no model has: {', '.join(unread)}")
    summary = _record(Summary, description["summary"])
    _require(not (by_target and (splines or "link" in description)), "it has several targets")
    link = None
    if "link" in description:
        link = LogLink(**_settings(description["link"], get_type_hints(LogLink)))
        _require(min(link.shift, link.total) >= 0 < min(link.floor, link.factor), "its link is out of range")
    return Model(
        kind, parameters, schema, features, prediction, band, summary, extras, link, splines, by_target
    )


class _Arrays(dict[str, Array]):
    """Arrays that are checked and removed as they are read."""

    def take(self, name: str, shape: tuple[int, ...] | None = None, dtype: Any = np.float64) -> Array:
        array = self.pop(name)
        _require(np.can_cast(array.dtype, dtype, "same_kind"), f"{name} has the type {array.dtype}")
        _require(shape in (None, array.shape), f"{name} has shape {array.shape}, not {shape}")
        array = np.asarray(array, dtype, order="C")
        _require(np.isfinite(array).all(), f"{name} holds NaN or infinity")
        return array

    def optional(self, name: str, shape: tuple[int, ...]) -> Array | None:
        return self.take(name, shape) if name in self else None

    def under(self, prefix: str) -> dict[str, Array]:
        """All whose names start so, in their own types, by the rest of their names."""
        names = [name for name in self if name.startswith(prefix)]
        return {name.removeprefix(prefix): self.take(name, dtype=self[name].dtype) for name in names}


def _functions(description: Mapping[str, Any], arrays: _Arrays, size: int) -> tuple[Linear, Band]:
    """The prediction and the band, of `size` features. One target has its numbers in the description."""
    names = "prediction", *_BAND_FUNCTIONS
    intercepts: dict[str, Any]
    settings: dict[str, Any]
    if "targets" in description:
        count = _typed("targets", description["targets"], int)
        _require(count > 1, f"its number of targets is {count}")
        intercepts = {name: arrays.take(f"intercept/{name}", (count,)) for name in names}
        settings = {name: arrays.take(f"band/{name}", (count,)) for name in _BAND_NUMBERS}
        settings |= _settings(description["band"], {"level": float | None})
    else:
        intercepts = _settings(description["intercepts"], dict.fromkeys(names, float))
        intercepts = {name: float(each) for name, each in intercepts.items()}
        settings = _settings(description["band"], _BAND_SETTINGS)
    shape = (*np.shape(intercepts["prediction"]), size)
    prediction = Linear(arrays.take("coef/prediction", shape), intercepts["prediction"])
    half_gap, below, above = (
        Linear(arrays.optional(f"coef/{name}", shape), intercepts[name]) for name in _BAND_FUNCTIONS
    )
    band = Band(half_gap, below, above, **settings)
    _require(
        np.min([band.floor, band.factor]) >= 0 and 0 <= (band.level or 0) <= 1,
        "its band's floor, factor or level is out of range",
    )
    return prediction, band


def _kernel(settings: Mapping[str, Any], arrays: _Arrays, n_features: int) -> Any:
    from ..features.kernels import Kernel  # it imports SciPy, which a linear model does not need

    kernel = Kernel(
        **_settings(settings, _KERNEL_SETTINGS),
        gamma=arrays.take("kernel/gamma")
        if "kernel/gamma" in arrays
        else _settings(settings, {"gamma": float})["gamma"],
        smoothness=settings.get("smoothness", Kernel.smoothness),
        centre=arrays.take("kernel/centre", (n_features,)),
        multiplier=arrays.take("kernel/multiplier", (n_features,)),
        landmarks=_landmarks(arrays, n_features),
    )
    _require(kernel.name in KERNELS, f"its kernel is {kernel.name!r}, not one of {', '.join(KERNELS)}")
    gamma = np.asarray(kernel.gamma)
    diagonal = gamma.diagonal() if gamma.ndim == 2 else gamma
    shapes = [(), (n_features,), *[(n_features, n_features)] * (not kernel.landmarks.sparse)]
    _require(
        gamma.shape in shapes and diagonal.min() >= 0 < diagonal.max() and 1 <= kernel.degree <= MAX_DEGREE,
        "its kernel's gamma or degree is out of range",
    )
    _require(kernel.smoothness in SMOOTHNESSES, f"its kernel's smoothness is {kernel.smoothness!r:.60}")
    _require(kernel.landmarks.n_rows > 0, "its kernel has no landmarks")
    return kernel


def _landmarks(arrays: _Arrays, n_features: int) -> Chunk:
    count = len(arrays["kernel/values"])
    if "kernel/indptr" not in arrays:
        return Chunk.dense(arrays.take("kernel/values", (count, n_features)))
    values = arrays.take("kernel/values", (count,))
    indices = arrays.take("kernel/indices", (count,), np.int64)
    indptr = arrays.take("kernel/indptr", dtype=np.int64)
    _require(check_indices(indices, indptr, n_features) == (-1, False), "its landmarks have invalid indices")
    return Chunk(values, indices, indptr, n_features)


def _settings(values: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """The values with these names, which must have these types and be finite."""
    settings = {name: _typed(name, values[name], annotation) for name, annotation in types.items()}
    for name, value in settings.items():
        _require(not isinstance(value, float) or math.isfinite(value), f"a number for {name} is {value}")
    return settings


def _record(cls: type, values: Mapping[str, Any]) -> Any:
    """A dataclass, checked against its annotations. A field that an older file lacks takes its default."""
    types = get_type_hints(cls)
    return cls(**{name: _typed(name, value, types.get(name, Any)) for name, value in values.items()})


def _typed(name: str, value: Any, annotation: Any) -> Any:
    """A value from JSON as its annotation has it: lists become tuples, and a mismatch raises TypeError."""
    origin, parts = get_origin(annotation) or annotation, get_args(annotation)
    value = value.item() if isinstance(value, np.generic) else value
    if origin in (Union, UnionType):
        for part in parts:
            try:
                return _typed(name, value, part)
            except TypeError:
                continue
    elif origin is tuple:
        if isinstance(value, list | tuple):
            parts = parts[:1] * len(value) if parts[-1] is ... else parts
            if len(parts) == len(value):
                return tuple(_typed(name, *pair) for pair in zip(value, parts, strict=True))
    elif origin is dict and isinstance(value, dict):
        return {key: _typed(name, each, parts[1]) for key, each in value.items()}
    elif origin is Any or isinstance(value, float | int if origin is float else origin):
        return value
    raise TypeError(f"{name} cannot be {value!r:.60}")


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
