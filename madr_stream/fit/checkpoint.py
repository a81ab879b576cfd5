"""The solvers' state in a file, written after every pass, so that a stopped run can go on."""

import json
import mmap
import os
from collections.abc import Sequence
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from ..automatic.choice import Choice
from ..data.chunk import Array, Chunk
from ..data.storage.scratch import release
from ..errors import DataError, ParameterError
from ..model.arrays import KERNELS
from ..passes.jobs import MapReduceJob, scramble
from ..solvers.design import Design, Gram, dense_features
from ..solvers.dual.proximal import PartState, ProximalWeights
from ..solvers.dual.solver import DualState
from ..solvers.primal.lbfgs import LbfgsState, Observation
from ..solvers.primal.state import PrimalState, Trial
from ..solvers.state import SolverState
from ..system.calls import mapped
from ..system.output import Path, open_output
from ..system.resources import MB
from ..system.urls import Url, located

FORMAT = b"madr-stream checkpoint 7\n"
# A run may resume with other values of these, which leave the problem as it is.
FREE_PARAMETERS = ("memory", "n_jobs", "verbose", "warm_start", "tol", "max_passes")
_PRIMAL_TYPES = PrimalState, Trial, LbfgsState, Observation
_DUAL_TYPES = DualState, PartState, ProximalWeights
_TYPES = {kind.__name__: kind for kind in (Gram, SolverState, *_PRIMAL_TYPES, *_DUAL_TYPES)}


class Checksum(MapReduceJob):
    """A hash of every value and its place. It depends on neither the chunks nor the machine."""

    def start(self) -> Array:
        return np.zeros(1, np.uint64)  # sums wrap around

    def add(self, sums: Array, chunk: Chunk) -> None:
        rows = _keys(np.arange(chunk.start, chunk.start + chunk.n_rows), 1)
        bits = chunk.values.view(f"u{chunk.values.itemsize}")
        if chunk.indices is None or chunk.indptr is None:
            by_row = np.einsum("ij,j->i", bits, _keys(np.arange(chunk.n_features), 2))
        else:
            running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(bits * _keys(chunk.indices, 2))])
            by_row = np.diff(running[chunk.indptr])
        for seed, part in enumerate([by_row, chunk.y, chunk.row_weights()]):
            sums += rows @ _keys(np.asarray(part).view(np.uint64), seed)


def _keys(numbers: Array, seed: int) -> Array:
    return scramble(numbers, seed).view(np.uint64) | np.uint64(1)


class Checkpoint:
    """A line that names the format, a line of JSON with the typed state, and the bytes of its arrays.

    A file that is not a checkpoint of the same settings is refused before any data is read.
    """

    def __init__(self, path: Path, settings: dict[str, Any], seed: int, inputs: Sequence[str] = ()):
        if isinstance(path := located(path), Url):
            raise ParameterError(
                f"a checkpoint is written after each pass, so it must be on a disk, not at {path}"
            )
        self._path, self._inputs = path, inputs
        kept = {name: value for name, value in settings.items() if name not in FREE_PARAMETERS}
        text = json.dumps(kept, default=lambda array: array.tolist())
        self._identity = {"settings": json.loads(text), "seed": seed}
        self._saved: dict[str, Any] = {}
        self._passes = -1  # that the file has seen
        self.kernel = settings["kernel"]  # the winner of "auto" replaces it
        # The splines and the kinds' comparison, as plain data. Other memory could give another choice.
        self.choices: dict[str, Any] = {}
        if os.path.exists(path) and os.path.getsize(path):
            self._read()
            self._identity["seed"] = self._saved["seed"]  # random_state=None draws one only once
            self.choices = self._saved["choices"]

    @property
    def seed(self) -> int:
        return self._identity["seed"]

    def of_other_data(self) -> DataError:
        return DataError(f"the checkpoint {self._path} comes from other data; remove it to start afresh")

    def resume(
        self, checksum: int, n_wild: int, design: Design, states: Sequence[SolverState]
    ) -> Choice | None:
        """Load the saved state, if there is one, and give the strength and the mix that it is for."""
        # The order of a kernel's landmarks can depend on rounding, and so on the chunks and threads.
        probe = np.zeros(0)
        if self.kernel in KERNELS:
            probe = dense_features(design.features, design.scaling, design.sample.slice(0, 1))[0]
        self._identity |= {"checksum": checksum, "n_wild": n_wild, "probe": probe.tolist()}
        saved, self._saved = self._saved, {}
        if not saved:
            return None
        if saved["checksum"] != checksum:
            raise self.of_other_data()
        same = len(saved["probe"]) == len(probe) and np.allclose(saved["probe"], probe, atol=1e-4)
        if not same or saved["n_wild"] != n_wild:
            raise ParameterError(
                f"the checkpoint {self._path} has other landmarks or wild rows; "
                "use the memory and n_jobs that made it"
            )
        design.gram = saved["gram"]
        if saved["mean"]:
            design.set_mean(*saved["mean"])
        for state, resumed in zip(states, saved["states"], strict=True):
            vars(state).update(vars(resumed), stop=None)
        self._passes = sum(state.passes for state in states)
        return Choice(**saved["choice"])

    def save(self, choice: Choice, design: Design, states: Sequence[SolverState]) -> None:
        passes = sum(state.passes for state in states)
        if passes == self._passes:
            return
        arrays: list[Array] = []

        def encode(value: Any) -> Any:
            if is_dataclass(value):
                named = {name: getattr(value, name) for name in value.__dataclass_fields__}  # and no cache
                return {"type": type(value).__name__, **named}
            if isinstance(value, np.generic):
                return value.item()
            arrays.append(value)
            offset = sum(each.nbytes for each in arrays[:-1])
            return {"array": (dtype_to_descr(value.dtype), value.shape, offset)}

        # The statistics pass gives the mean of stored columns, but that of kernel values comes from passes.
        mean = (design.stored_mean, design.mean_is_exact) if design.columns is None else None
        fields = {
            **self._identity,
            "gram": design.gram,
            "mean": mean,
            "states": states,
            "choice": vars(choice),
            "choices": self.choices,
        }
        header = FORMAT + json.dumps(fields, default=encode).encode()
        with open_output(self._path, self._inputs) as file:
            file.write(header + b" " * (-(len(header) + 1) % 64) + b"\n")
            for array in arrays:
                flat = array.reshape(-1).view(np.uint8)
                for start in range(0, len(flat), 4 * MB):
                    file.write(flat[start : start + 4 * MB].data)
                    release(array)
        self._passes = passes

    def _read(self) -> None:
        with open(self._path, "rb") as file:
            try:
                if file.read(len(FORMAT)) != FORMAT:
                    raise ValueError
                header, contents = file.readline(), mapped(file.fileno())
                self._saved = json.loads(header, object_hook=partial(_decode, contents, file.tell()))
            except (ValueError, TypeError, KeyError):
                raise ParameterError(
                    f"{self._path} exists and is not a whole checkpoint of this release; "
                    "remove it, or choose another name"
                ) from None
        old, new = self._saved["settings"], self._identity["settings"]
        if changed := [f"{name}={old.get(name)!r}" for name in new if old.get(name) != new[name]]:
            raise ParameterError(
                f"the checkpoint {self._path} comes from other settings ({', '.join(changed)}); "
                "remove it to start afresh"
            )


def _decode(contents: mmap.mmap, start: int, fields: dict[str, Any]) -> Any:
    if "array" not in fields:
        return _TYPES[fields.pop("type")](**fields) if "type" in fields else fields
    descr, shape, offset = fields["array"]
    array = np.ndarray(shape, descr_to_dtype(descr), contents, start + offset)
    return array if array.dtype.names else array.copy()  # the rows' records may not fit in memory
