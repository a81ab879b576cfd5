"""An estimator's state as versioned plain data, so that its pickle names no internal class.

An internal dataclass is stored as a dict of its fields, with its key in `_RECORDS` under "record". Arrays
are stored as they are, so a resumed stream repeats an unpaused one bit for bit.

A new parameter, or a new field with a default, needs no code here. A new dataclass needs an entry in
`_RECORDS`. To rename or remove a field, or change its meaning, raise VERSION and convert older data in
`_unpacked`.
"""

from dataclasses import MISSING, fields, is_dataclass, replace
from typing import Any

from ..data import Chunk, Schema
from ..data.encoding import encoder
from ..errors import DataError
from ..features import kernels, mapping, moments, scaling, splines, statistics
from ..model.model import Band, Linear, LogLink, Model, Summary
from ..online import chosen, digest, gram_digest, log_rows, stream, wide_digest
from .first_rows import FirstRows
from .migration import migrated

VERSION = 2

# The keys are stored, so they stay when a class is renamed.
_RECORDS: dict[str, Any] = {
    "Band": Band,
    "Basis": gram_digest.Basis,
    "Chosen": chosen.Chosen,
    "Chunk": Chunk,
    "Column": encoder.Column,
    "Encoder": encoder.Encoder,
    "FeatureMap": mapping.FeatureMap,
    "FirstRows": FirstRows,
    "GramDigest": gram_digest.GramDigest,
    "Kernel": kernels.Kernel,
    "Linear": Linear,
    "LogLink": LogLink,
    "LogRows": log_rows.LogRows,
    "Model": Model,
    "Moments": moments.Moments,
    "Reservoir": digest.Reservoir,
    "Sample": statistics.Sample,
    "Scaling": scaling.Scaling,
    "Schema": Schema,
    "SplineBasis": splines.Basis,
    "SplineLine": splines.Line,
    "SplineTerm": splines.SplineTerm,
    "Splines": splines.Splines,
    "Stream": stream.Stream,
    "Summary": Summary,
    "Term": encoder.Term,
    "WideDigest": wide_digest.WideDigest,
}
_KEYS = {cls: key for key, cls in _RECORDS.items()}


def get_state(estimator: Any) -> dict[str, Any]:
    """The estimator's attributes, with its model and its stream as plain data."""
    state = vars(estimator) | {"_pickle_version": VERSION}
    if paused := estimator._stream:
        # Losses and thread counts follow from the parameters, and are derived again on loading.
        settings = {"parameters": paused.settings.parameters, "seed": paused.settings.features.seed}
        if isinstance(paused, FirstRows) and paused.stream:
            paused = replace(paused, stream=replace(paused.stream, settings=None, resources=None))  # type: ignore[arg-type]
        state["_stream"] = replace(paused, settings=settings, resources=None)
    return state | {name: _packed(state[name]) for name in ("model_", "_stream") if name in state}


def set_state(estimator: Any, state: dict[str, Any]) -> None:
    """The inverse of `get_state`. Parameters and fields that the state lacks take their defaults."""
    state = dict(state if "_pickle_version" in state else migrated(state))
    if (version := state.pop("_pickle_version", VERSION)) > VERSION:
        name = type(estimator).__name__
        raise DataError(
            f"this {name} has pickle format {version}, from a newer madr-stream; upgrade to read it"
        )
    model, paused = _unpacked(state.pop("model_", None)), _unpacked(state.pop("_stream", None))
    state = {each.name: each.default for each in fields(estimator) if each.default is not MISSING} | state
    if paused and paused.resources is None:
        stored = object.__new__(type(estimator))  # as it was at the last partial_fit
        vars(stored).update(state | paused.settings["parameters"])
        settings, paused.resources = stored._settings(), stored._resources()
        paused.settings = settings.with_seed(paused.settings["seed"])
        if isinstance(paused, FirstRows) and paused.stream:
            paused.stream.settings, paused.stream.resources = paused.settings, paused.resources
    if model:
        estimator._set_model(model)
    vars(estimator).update(state | ({"_stream": paused} if paused else {}))


def _packed(value: Any) -> Any:
    if is_dataclass(value):
        value = {"record": _KEYS[type(value)]} | {
            each.name: getattr(value, each.name) for each in fields(value)
        }
    if isinstance(value, dict):
        return {name: _packed(each) for name, each in value.items()}
    return type(value)(map(_packed, value)) if type(value) in (list, tuple) else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict):
        value = {name: _unpacked(each) for name, each in value.items()}
        if value.get("record") == "Moments":
            value.pop("fractional", None)  # gone since format 2
        try:
            return _RECORDS[value.pop("record")](**value) if "record" in value else value
        except (KeyError, TypeError) as error:
            raise DataError(
                f"this pickle is from a newer madr-stream ({error}); upgrade to read it"
            ) from None
    return type(value)(map(_unpacked, value)) if type(value) in (list, tuple) else value
