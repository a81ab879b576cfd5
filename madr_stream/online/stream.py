"""The rows given to `partial_fit`: a buffer of the latest, and a digest of all before."""

import threading
from dataclasses import replace
from typing import Any

import numpy as np

from ..data import Chunk, Schema
from ..data.chunk import concatenate
from ..errors import DataError, ParameterError
from ..model import Model
from ..passes import one_blas_thread
from ..preparation import require_memory
from ..recap import Recap
from ..recipe import Recipe
from ..resources import MB, Resources
from ..solvers.survey import MomentsJob
from .digest import Digest, Reservoir, head, passes_over
from .folds import Folds
from .held import fit_held
from .passage import FEWEST_JUDGED, MOST_JUDGED, Passage, is_scattered
from .schedule import Pace, Schedule
from .sums import Sums, can_sum
from .tracker import Tracker

BATCH_BYTES = 4 * MB  # enough to repay a pass
BATCH_ROWS = 32768  # to track as many costs about as much as a few solves
CHUNK_OVERHEAD = 600  # bytes of Python objects
SAMPLE_PER_FEATURE, FEWEST_SAMPLED = 6, 512  # rows, from which the tracker learns the correlations


class Stream:
    """The schedule marks some chunks for a solve, and a tracker follows those after the last mark.

    Both wait until the model is asked for. Asking changes nothing that follows.
    """

    _buffer: list[Chunk]
    _digest: Digest | Passage | None = None
    _schedule: Schedule | None = None
    _scattered: bool | None = None
    _n_unmarked = 0  # the buffer's last chunks
    # What looks have worked out.
    _solved: tuple[Model, Chunk | Reservoir] | None = None  # at the mark, with its rows
    _tracker: Tracker | None = None
    _n_tracked = 0

    def __init__(self, schema: Schema, recipe: Recipe, resources: Resources, fitted: Model | None = None):
        """With `fitted`, the stream goes on from the rows of that model."""
        self.schema, self.recipe = schema, recipe
        if fitted is not None:
            _require_same_features(fitted.parameters, recipe.parameters)
        self._kind: type[Digest] = Sums if can_sum(schema, recipe, resources) else Folds
        self._lock = threading.Lock()
        self._empty_buffer()
        self.configure(recipe, resources)
        if fitted is not None:
            self._digest = digest = self._kind.after(fitted, recipe, resources)
            self._schedule = Schedule.after(digest.n_rows, digest.target)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None, "_solved": None, "_tracker": None, "_n_tracked": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def configure(self, recipe: Recipe, resources: Resources) -> None:
        """Use these settings from now on, for the earlier rows too as far as the digest allows."""
        if recipe.coverage is not None:
            raise ParameterError("partial_fit holds out no rows to calibrate coverage; use fit on the chunks")
        _require_same_features(self.recipe.parameters, recipe.parameters)
        self.recipe, self.resources = replace(recipe, features=self.recipe.features), resources
        self._mark(self._schedule and replace(self._schedule, solved_rows=0))

    def add(self, chunk: Chunk) -> None:
        """Take in these rows, or raise and stay as before. The caller may then reuse their arrays."""
        _require_squares(chunk)
        if self._digest is None:
            size, n_rows = self._size_with(chunk)
            require_memory(self.resources, self.recipe.features, chunk.n_features, n_rows, size / n_rows + 32)
            if self._schedule is None and self._kind is Folds and self._is_full(size, n_rows):
                # A solve for the first few rows is all that a tracker needs to start from.
                few = chunk.slice(0, min(MOST_JUDGED, chunk.n_rows // 2))
                rest = chunk.slice(few.n_rows, chunk.n_rows)
                if few.row_weights().any() and rest.row_weights().any() and is_scattered([few]):
                    self._take(few)
                    chunk = rest
        self._take(chunk)

    def settle(self) -> None:
        self._mark(self._schedule and self._schedule.solved())

    def model(self) -> Model:
        with self._lock, one_blas_thread():
            if not self._n_unmarked:
                return self._marked_model()
            if self._tracker is None:
                passed = self._passed()
                self._tracker = passed.tracker.copy() if passed else self._new_tracker()
            while self._n_tracked < self._n_unmarked:
                self._tracker.add(self._buffer[self._n_tracked - self._n_unmarked])
                self._n_tracked += 1
            return self._tracker.model()

    def with_recap(self, model: Model) -> Model:
        """The latest model, with the statistics of all rows, which only a file needs."""
        if model.extras:
            return model
        with self._lock:
            passed = self._passed()
            recap = passed.digest().recap() if passed else Recap.read(self._marked_model())
        if self._n_unmarked:
            with passes_over([concatenate(self._buffer[-self._n_unmarked :])], self.resources) as passes:
                columns, target = passes.run([MomentsJob(self.schema.n_features, None)])[0]
            recap = replace(recap, columns=recap.columns + columns, target=recap.target + target)
        return recap.attached_to(model)

    def _take(self, chunk: Chunk) -> None:
        size, n_rows = self._size_with(chunk)
        full, scattered = self._is_full(size, n_rows), self._scattered
        if (full and self._kind is Folds) or (self._scattered is None and n_rows >= FEWEST_JUDGED):
            self._scattered = is_scattered([chunk, *self._buffer[:-MOST_JUDGED:-1]])
        schedule = (self._schedule or Schedule.before(chunk)).counting(chunk)
        pace = self._pace(schedule.solved_rows)
        due = schedule.is_due(pace) or scattered != self._scattered
        if not full:
            self._buffer.append(chunk.copied())
            self._buffered_bytes, self._buffered_rows, self._schedule = size, n_rows, schedule
            self._n_unmarked += 1
            if len(self._buffer) * CHUNK_OVERHEAD > BATCH_BYTES:
                self._buffer, due = [concatenate(self._buffer)], True
            if due:
                self._mark(schedule.solved())
            return
        if pace is Pace.LASTING and not due:
            self._pass(chunk)
            self._mark(schedule.passed())
        else:
            held = [concatenate(self._buffer)] if self._buffer else []
            self._digest = self._absorbed([*held, chunk])
            self._mark(schedule.solved())
        self._empty_buffer()

    def _pace(self, solved_rows: int) -> Pace:
        features = self.recipe.features
        if solved_rows < FEWEST_JUDGED:
            return Pace.CAREFUL
        if features.kernel != "linear":
            return Pace.BLIND if solved_rows < features.n_components else Pace.CAREFUL
        if self._kind is Folds and not self._scattered:
            return Pace.BLIND
        if len(self.recipe.losses) > 1:
            return Pace.CAREFUL
        if self._scattered:
            return Pace.LASTING if self._kind is Folds else Pace.CAREFUL
        return Pace.WHITENED

    def _new_tracker(self) -> Tracker:
        solved = self._marked_model()
        if self._kind is Folds or (self._scattered and solved.features.kernel is None):
            return Tracker(solved, self.recipe, entangled=not self._scattered)
        assert self._solved is not None and solved.prediction.coef is not None
        rows, count = self._solved[1], max(SAMPLE_PER_FEATURE * len(solved.prediction.coef), FEWEST_SAMPLED)
        count = min(count, self.resources.memory // (64 * len(solved.prediction.coef)))
        if isinstance(rows, Chunk):
            rows = Reservoir().offered([rows], count, self.recipe.features.seed)
        return Tracker(solved, self.recipe, head(rows.sample, count))

    def _pass(self, chunk: Chunk) -> None:
        """Hand the buffer and this chunk to a passage."""
        passed, digest = self._passed(), self._digest or self._kind.empty(self.schema)
        with one_blas_thread():
            tracker = self._tracker or (passed.tracker if passed else self._new_tracker())
        passage = digest if isinstance(digest, Passage) else Passage(digest)
        untracked = len(self._buffer) - self._n_unmarked + self._n_tracked
        passage.add([*self._buffer, chunk], tracker, untracked, self.recipe, self.resources)
        self._digest = passage

    def _passed(self) -> Passage | None:
        """The passage, if there is one and no mark after it."""
        digest = self._digest
        return digest if isinstance(digest, Passage) and self._n_unmarked == len(self._buffer) else None

    def _marked_model(self) -> Model:
        if self._solved is None:
            marked = self._buffer[: len(self._buffer) - self._n_unmarked]
            rows = [concatenate(marked)] if marked else []
            if self._digest is None:
                self._solved = fit_held(rows[0], self.schema, self.recipe, self.resources), rows[0]
            else:
                digest = self._absorbed(rows) if rows else self._digest
                self._solved = digest.model(self.recipe, self.resources), digest.reservoir
        return self._solved[0]

    def _mark(self, schedule: Schedule | None) -> None:
        self._schedule, self._solved, self._tracker = schedule, None, None
        self._n_unmarked = self._n_tracked = 0

    def _empty_buffer(self) -> None:
        self._buffer = []
        self._buffered_bytes = self._buffered_rows = 0

    def _size_with(self, chunk: Chunk) -> tuple[int, int]:
        return self._buffered_bytes + chunk.nbytes, self._buffered_rows + chunk.n_rows

    def _is_full(self, size: int, n_rows: int) -> bool:
        if self._kind is Sums and self._digest is not None:
            large = size - self._buffered_bytes > BATCH_BYTES
            return large or n_rows > BATCH_ROWS or size > self.resources.memory / 32
        return n_rows > self._kind.capacity(size / n_rows, self.schema, self.recipe, self.resources)

    def _absorbed(self, chunks: list[Chunk]) -> Digest:
        digest = self._digest or self._kind.empty(self.schema)
        return digest.absorbed(chunks, self.recipe, self.resources)


def _require_same_features(old: dict[str, Any], new: dict[str, Any]) -> None:
    for name in ("scale", "kernel", "gamma", "degree", "coef0", "n_components"):
        if old.get(name, new[name]) != new[name]:
            raise ParameterError(f"partial_fit cannot change {name} from {old[name]!r}; fit anew")


def _require_squares(chunk: Chunk) -> None:
    """A buffered row that could not be summed would spoil every later call."""
    for part in (chunk.values, chunk.y, chunk.weights):
        if part is not None and part.itemsize == 8:
            flat = part.ravel()
            if not np.einsum("i,i", flat, flat) < 1e290:
                raise DataError("the chunk holds numbers too large to square (above 1e140); rescale them")
