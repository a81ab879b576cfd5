"""The rows given to `partial_fit`: a buffer of the latest, and a digest of all before."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import astuple, dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from ..automatic.wild import WildRows
from ..data import Chunk, Schema
from ..data.chunk import concatenate
from ..errors import DataError, ParameterError
from ..fit.screening import warn_of_wild_rows
from ..fit.settings import FitSettings
from ..model.model import LogLink, Model
from ..model.training_statistics import TrainingStatistics
from ..plan.memory import has_room_for_squares, require_memory
from ..plan.shape import Shape
from ..system.blas import SINGLE_THREADED
from ..system.resources import MB, Resources
from .chosen import Chosen
from .digest import Digest, Reservoir, some_rows
from .gram_digest import FEWEST_KEPT, GramDigest, gram_fits
from .gram_tracker import GramTracker
from .growth import with_new_knots
from .held import fit_buffer
from .intake import Intake
from .log_rows import LogRows
from .tracker import Tracker, without_wild
from .wide_digest import FIRST_SOLVED_ROWS, WideDigest, may_filter
from .wide_tracker import WideTracker

BATCH_BYTES = 4 * MB  # buffered before a Gram digest is updated, to amortise the fixed cost of a pass
MOST_TRACKED_BYTES = 16 * MB  # between two looks; with more, solving a Gram digest is the quicker
LARGEST_UNTHREADED = 120  # features
MOST_UNMERGED = 256  # chunks, that cost less to visit one by one than to copy into one
CHUNK_OVERHEAD = 600  # bytes of Python objects for each buffered chunk
_FIXED = (
    *("log_target", "scale", "kernel", "interactions"),
    *("gamma", "gamma_factor", "smoothness", "degree", "coef0", "n_components"),
)


@dataclass(eq=False, repr=False)
class Stream:
    """Adding rows is cheap, and the model is brought up to date when it is asked for, which is a *look*.

    A look solves, unless a tracker can follow the rows since the last one. No look alters the buffer's rows
    or the digest, so a solve gives the same model whatever looks came before.
    """

    schema: Schema
    settings: FitSettings
    resources: Resources
    wide: bool  # whether the digest is a WideDigest rather than a GramDigest
    digest: Digest | None = None
    buffer: list[Chunk] = field(default_factory=list)
    buffered_bytes: int = 0
    buffered_rows: int = 0
    skipped: int = 0  # rows that the digest left out
    warned: bool = False
    tracker: dict[str, Any] | None = None  # a Tracker's fields
    pending: list[Chunk] = field(default_factory=list)  # rows that the tracker has yet to take
    pending_bytes: int = 0
    unseen_rows: int = 0  # since the last look
    log_rows: LogRows | None = None  # with `log_target`; all other parts then see only logarithms
    link: LogLink | None = None  # as of the last solve
    chosen: Chosen | None = None  # with splines, the buffer, the digest and the tracker hold their features

    def __post_init__(self) -> None:
        self._lock = threading.Lock()  # threads may predict at once
        self._latest: Model | None = None
        self._needed = np.inf  # memory, when last checked. Further rows cannot double a linear fit's
        if self.tracker:  # it writes to its arrays, which may be another stream's or a read-only file's
            self.tracker = {
                name: np.array(each) if isinstance(each, np.ndarray) else each
                for name, each in self.tracker.items()
            }

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, each.name) for each in fields(self))

    @classmethod
    def start(cls, schema: Schema, settings: FitSettings, resources: Resources, fitted: Model | None) -> Self:
        """With `fitted`, the stream goes on from the rows of that model."""
        check_settings(settings, (fitted or settings).parameters)
        stream = cls(schema, settings, resources, wide=False, chosen=(chosen := Chosen.of(fitted)))
        stream.wide = not gram_fits(stream._schema, stream._settings, resources)
        if fitted is not None:
            if kernel := fitted.features.kernel:
                marks = kernel.landmarks
                stream._require_memory(marks, marks.n_rows, marks.nbytes)
            stream.log_rows = LogRows(fitted.link) if fitted.link else None
            base = replace(chosen.inner(fitted) if chosen else fitted, link=None)
            stream.digest = stream._digest_type.from_model(base, stream._settings, resources)
            stream.skipped = fitted.summary.skipped
        return stream

    @classmethod
    def of_fit(
        cls, fitted: Model, rows: Iterable[Chunk], settings: FitSettings, resources: Resources
    ) -> Self:
        """As `start`, but the model's own rows take the place of estimates where they can."""
        stream = cls.start(fitted.schema, settings, resources, fitted)
        stream.warned, link = fitted.summary.skipped > 0, fitted.link
        if fitted.features.kernel:  # a level's effect, among its features, holds these rows' targets
            return stream
        if isinstance(estimate := stream.digest, WideDigest):
            digest = replace(estimate, reservoir=Reservoir())
            for part in (
                part for chunk in rows for part in stream._parts(link.logs(chunk) if link else chunk)
            ):
                digest = digest.counting([part], (digest.columns, digest.target), stream._settings, resources)
            stream.digest = replace(estimate, reservoir=digest.reservoir)
            return stream
        stream.digest, stream.skipped = None, 0
        stream.log_rows = LogRows(replace(link, total=0.0)) if link else None
        for chunk in rows:
            stream.add(chunk)
        if stream.buffer:
            stream._absorb([])
        return stream

    def grow(self, chunk: Chunk, schema: Schema) -> None:
        """Give the splines the knots that these rows need, and the keys of this schema."""
        assert self.chosen is not None and self.digest is not None
        fitted, embedding = with_new_knots(self.chosen.fitted, schema, [chunk], self.resources)
        if embedding is None:
            return
        chosen, digest = Chosen(fitted), self.digest
        if not (self.wide or gram_fits(chosen.schema, self._settings, self.resources)):
            with SINGLE_THREADED:
                base = digest.model(self._settings, self.resources)
            digest = WideDigest(
                digest.schema, digest.columns, digest.target, digest.n_rows, digest.reservoir, base
            )
        self._drop_tracker()
        self.digest, self.buffer = digest.embedded(embedding), list(map(embedding.rows, self.buffer))
        self.schema, self.chosen, self.wide = schema, chosen, isinstance(digest, WideDigest)
        self._latest = None

    def configure(self, settings: FitSettings, resources: Resources) -> None:
        """Use these settings from now on, for the earlier rows too as far as the digest allows."""
        self.settings, differs = reconfigured(self.settings, settings)
        if differs or resources.memory < self.resources.memory:
            self._drop_tracker()
        self.resources, self._needed = resources, np.inf

    def add(self, chunk: Chunk) -> None:
        """Take in these rows, or raise and stay as before. The caller may then reuse their arrays."""
        log_rows = self.log_rows
        if self.settings.parameters["log_target"]:
            log_rows = log_rows or LogRows.of(chunk, self.resources)
            log_rows, chunk = log_rows.with_rows(chunk, self.settings.features.seed, self.resources)
        check_magnitudes(chunk)
        for part in self._parts(chunk):
            self._add(part)
        self.log_rows = log_rows

    def _parts(self, chunk: Chunk) -> Iterator[Chunk]:
        """The rows as the digest sees them."""
        if self.chosen is None:
            yield chunk
            return
        step = self.chosen.most_rows(self.resources)
        for part in chunk.blocks(step):
            if part.row_weights().any():
                yield self.chosen.rows(part)

    def _add(self, chunk: Chunk) -> None:
        size, n_rows = self.buffered_bytes + chunk.nbytes, self.buffered_rows + chunk.n_rows
        is_kernel = self._settings.features.has_landmarks
        if is_kernel or (self.digest is None and 2 * self._needed > self.resources.memory):
            self._needed = self._require_memory(chunk, n_rows, size)
        is_full = self._is_full(size, n_rows)
        limit = min(self.resources.memory / 32, np.inf if self.wide else MOST_TRACKED_BYTES)
        if self.pending_bytes + chunk.nbytes > limit or (is_full and not self._has_room_for_both()):
            self._drop_tracker()
        if self.tracker or not is_full:
            chunk = chunk.copied()
        if is_full:
            self._absorb([chunk])
        else:
            self.buffer.append(chunk)
            self.buffered_bytes, self.buffered_rows = size, n_rows
        self._latest, self.unseen_rows = None, self.unseen_rows + chunk.n_rows
        if self.tracker:
            self.pending.append(chunk)
            self.pending_bytes += chunk.nbytes + CHUNK_OVERHEAD
        if len(self.buffer) * CHUNK_OVERHEAD > BATCH_BYTES:
            self._merged_buffer()

    def _absorb(self, more: list[Chunk]) -> None:
        # The threads share one chunk evenly, which repays a copy unless the new rows are many.
        small = not self.wide and sum(chunk.nbytes for chunk in more) <= BATCH_BYTES
        chunks = [concatenate(self.buffer + more)] if small else self._merged_buffer() + more
        with SINGLE_THREADED:
            self.digest, self.skipped, _ = self._absorbed(chunks)
        self.buffer, self.buffered_bytes, self.buffered_rows = [], 0, 0

    def model(self) -> Model:
        with self._lock:
            with SINGLE_THREADED if self._may_thread else nullcontext():
                self._latest = self._latest or ((tracked := self._tracked()) and self._outer(tracked))
            if self._latest is None:
                with SINGLE_THREADED:
                    self._latest = self._outer(self._solved(may_track=True))
                self.link = self.log_rows.link(self._latest, self.resources) if self.log_rows else None
            self.unseen_rows = 0
            return replace(self._latest, link=self.link) if self.link else self._latest

    def described(self, model: Model) -> Model:
        """The stream's model with the statistics from which a saved one goes on. Only a solve has them."""
        with self._lock, SINGLE_THREADED:
            if model.extras:
                return model
            return replace(model, extras=self._outer(self._solved(may_track=False)).extras)

    @property
    def _schema(self) -> Schema:
        return self.chosen.schema if self.chosen else self.schema

    @property
    def _settings(self) -> FitSettings:
        return self.chosen.settings(self.settings) if self.chosen else self.settings

    def _outer(self, model: Model) -> Model:
        return self.chosen.outer(model, self.settings) if self.chosen else model

    def _tracked(self) -> Model | None:
        state, pending = self.tracker, self.pending
        self._drop_tracker()  # and so it stays if the update is interrupted
        if state is None:
            return None
        tracker = (WideTracker if self.wide else GramTracker)(**state)
        if pending and not tracker.add(concatenate(pending), self._settings):
            return None
        if isinstance(tracker, WideTracker) and tracker.needs_refining and not self._refine(tracker):
            return None
        self.tracker = vars(tracker)
        return tracker.model(self._settings)

    def _refine(self, tracker: WideTracker) -> bool:
        chunks = self.buffer if len(self.buffer) <= MOST_UNMERGED else self._merged_buffer()
        if tracker.earlier is not None:  # it started from a digest that had the buffer's first rows
            (rows,) = self._merged_buffer()
            count = tracker.n_rows + tracker.skipped - tracker.solved.summary.rows
            chunks = [rows.slice(rows.n_rows - count, rows.n_rows)]
        return tracker.refine([tracker.tamed(chunk) for chunk in chunks], self.resources.threads)

    def _solved(self, may_track: bool) -> Model:
        rows, digest, wild = self._merged_buffer(), self.digest, None
        if digest is None:
            model, wild = self._filtered(rows) or fit_buffer(
                rows[0], self._schema, self._settings, self.resources
            )
            if wild:
                self._warn(wild)
        else:
            digest, skipped, wild = self._absorbed(rows) if rows else (digest, self.skipped, None)
            model = digest.model(self._settings, self.resources)
            model = replace(model, summary=replace(model.summary, skipped=skipped))
        if may_track and (tracker := self._new_tracker(model, digest, wild)):
            tracker.wild = astuple(wild.fences) if wild else None
            self.tracker = vars(tracker)
        return model

    def _filtered(self, chunks: list[Chunk]) -> tuple[Model, WildRows | None] | None:
        """What `fit_buffer` gives, but sooner and without a certificate, if the rows are many and suit."""
        if not (self.wide and self.buffered_rows > FEWEST_KEPT and may_filter(chunks, self._settings)):
            return None
        chunks, moments, wild, model = self._intake.screened(WideDigest.empty(self._schema), chunks)
        if model is None:
            return None
        model = replace(model, summary=replace(model.summary, skipped=wild.count if wild else 0))
        sample = some_rows(chunks[0], self._settings.features.seed)
        return TrainingStatistics.of(model, *moments, sample, None).attached_to(model), wild

    def _new_tracker(self, model: Model, digest: Digest | None, wild: WildRows | None) -> Tracker | None:
        """None unless the next look, if it comes as soon as this one did, will need no solve.

        A first look says nothing of the next, so it starts a tracker only where that would last, or is cheap.
        """
        settings, next_growth = self._settings, 1 + self.unseen_rows / model.summary.rows
        pays = model.summary.rows <= FIRST_SOLVED_ROWS if self.wide else model.is_linear
        if next_growth >= 2 and not pays:
            return None
        if digest is None:
            rows = without_wild(self.buffer[0], wild.fences if wild else None)
        if self.wide:
            known = digest or TrainingStatistics.read(model)
            sample = digest.some_rows() if digest else some_rows(rows, settings.features.seed)
            tracker = WideTracker.start(
                model, (known.columns, known.target), sample, settings, digest is None
            )
            return tracker if next_growth * tracker.n_rows < tracker.most_rows else None
        if next_growth >= (growth := GramTracker.growth(model, settings)):
            return None
        digest = digest or GramDigest.of_rows(
            model, rows, self._intake.moments([rows], self.resources), settings, self.resources
        )
        assert isinstance(digest, GramDigest)
        return GramTracker.start(model, digest, settings, growth)

    def _drop_tracker(self) -> None:
        self.tracker, self.pending, self.pending_bytes = None, [], 0

    def _has_room_for_both(self) -> bool:
        """Whether the tracker can stay while the digest absorbs rows. A wide one starts from the new base."""
        features = self._settings.features
        size = self._schema.n_features if features.kernel == "linear" else features.n_components
        return not self.wide and has_room_for_squares(int(1.25 * size), self.resources)

    def _require_memory(self, chunk: Chunk, n_rows: int, size: int) -> int:
        """A kernel is to have all its landmarks, and their Gram matrix, however few rows have come."""
        features = self._settings.features
        count = n_rows if features.kernel == "linear" else max(n_rows, features.n_components)
        shape = Shape(count, chunk.n_features, chunk.values.size / chunk.n_rows, size / n_rows)
        return require_memory(features.shape(shape), self.resources, len(self._settings.losses))

    @property
    def _may_thread(self) -> bool:
        """Whether an update might start BLAS's threads. To forbid them takes as long as a small one."""
        small = self._schema.n_features <= LARGEST_UNTHREADED and self._settings.features.kernel == "linear"
        return self.pending_bytes > BATCH_BYTES / 8 or not small

    @property
    def _digest_type(self) -> type[Digest]:
        return WideDigest if self.wide else GramDigest

    def _is_full(self, size: int, n_rows: int) -> bool:
        if not self.wide and self.digest is not None:
            return size > min(BATCH_BYTES, self.resources.memory / 32)
        return n_rows > self._digest_type.capacity(
            size / n_rows, self._schema, self._settings, self.resources
        )

    def _merged_buffer(self) -> list[Chunk]:
        """The buffer as at most one chunk."""
        if len(self.buffer) > 1:
            self.buffer = [concatenate(self.buffer)]
        return self.buffer

    def _absorbed(self, chunks: list[Chunk]) -> tuple[Digest, int, WildRows | None]:
        """The digest with these rows, but for wild ones; the new count of those; and those of these rows."""
        digest = self.digest or self._digest_type.empty(self._schema)
        chunks, moments, wild, model = self._intake.screened(digest, chunks)
        if wild:
            self._warn(replace(wild, row=wild.row + digest.n_rows + self.skipped))
        if isinstance(digest, WideDigest) and model:
            digest = replace(digest.counting(chunks, moments, self._settings, self.resources), base=model)
        elif chunks:
            digest = digest.absorbed(chunks, moments, self._settings, self.resources)
        return digest, self.skipped + (wild.count if wild else 0), wild

    @property
    def _intake(self) -> Intake:
        splines = self.chosen.fitted.splines if self.chosen else None
        return Intake(self._schema, self._settings, self.resources, len(splines.lines) if splines else None)

    def _warn(self, wild: WildRows) -> None:
        if not self.warned:
            self.warned, wild = True, self.chosen.in_variables(wild) if self.chosen else wild
            warn_of_wild_rows(wild, f"row {wild.row:,} of the stream (counting from 0)", self.schema)


def reconfigured(old: FitSettings, given: FitSettings) -> tuple[FitSettings, bool]:
    """A stream keeps its features and its seed. Also gives whether the model would differ."""
    check_settings(given, old.parameters)
    seed = {"random_state": old.parameters["random_state"]}
    new = replace(given, features=old.features, parameters=given.parameters | seed)
    return new, replace(new, parameters=old.parameters) != old


def check_settings(settings: FitSettings, old: dict[str, Any]) -> None:
    """`old` has the parameters under which the earlier rows were seen."""
    if settings.coverage is not None:
        raise ParameterError("partial_fit holds out no rows to calibrate coverage; use fit on the chunks")
    old = {"log_target": False} | old
    for name in _FIXED:
        if name in old and not np.array_equal(old[name], settings.parameters[name]):
            raise ParameterError(f"partial_fit cannot change {name} from {old[name]!r}; fit anew")


def check_magnitudes(chunk: Chunk) -> None:
    """Refuse values whose squares overflow: once buffered, they would make every later call fail."""
    for part in (chunk.values, chunk.y, chunk.weights):
        if part is not None and part.itemsize == 8:
            flat = part.ravel()
            if not np.einsum("i,i", flat, flat) < 1e290:
                raise DataError("the chunk holds numbers too large to square (above 1e140); rescale them")
