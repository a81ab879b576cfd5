"""Sources end to end, read in checked chunks."""

import copy
import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from ..errors import DataError
from ..system.identity import WatchedFile
from ..system.resources import MB, Resources
from ..system.threads import in_order
from .chunk import Chunk
from .columns.matching import drop_option
from .columns.positions import column_names
from .findings import Findings
from .source import ReadOptions, Schema, Source, listing
from .storage.spool import spooled
from .validation import checked, require_finite

if TYPE_CHECKING:
    from .encoding.decision import Rows
    from .encoding.expansion import Expansion

_DEFAULTS = ReadOptions()
_QUICKLY_COPIED = 2 * MB


class Span(NamedTuple):
    """A run of rows within one source, numbered over the whole data set."""

    start: int
    stop: int


class Dataset:
    """Rows from one or more sources, with random access from any thread."""

    def __init__(
        self,
        sources: Sequence[Source],
        resources: Resources,
        options: ReadOptions = _DEFAULTS,
        paths: Sequence[str] = (),
        use_target: bool = True,
    ):
        self.sources = tuple(sources)
        self.resources, self.options, self.paths = resources, options, tuple(paths)
        self.files = self.paths  # and those that they link to: no output may replace one
        self.watched: list[WatchedFile] = []  # the paths as they were opened, for `files.reopen`
        self._filled = tuple(source for source in sources if source.n_rows)
        self._readers = list(self._filled)  # `reuse` may replace these with decoded copies
        if not self._filled:
            raise DataError(f"{self.name} has no rows")
        self.schema = self._filled[0].schema
        self.n_features = self.schema.n_features
        *self._starts, self.n_rows = accumulate((source.n_rows for source in self._filled), initial=0)
        self.n_values = sum(source.n_values for source in sources)
        self.nbytes = sum(source.nbytes for source in sources)
        self.sparse = any(source.sparse for source in self._filled)
        self.has_target = use_target and all(source.has_target for source in self._filled)
        self.n_targets = common_target_count(self._filled) if self.has_target else 1
        self._drop_missing = options.missing == "drop"
        # Whether a row may have NaN for some of several targets.
        self.may_lack_targets = self.n_targets > 1 and (
            self._drop_missing or any(source.lacks_targets for source in self._filled)
        )
        self._use_target = use_target
        # Dropping a row gives it a weight of zero.
        self.has_weights = self._drop_missing or any(
            source.has_empty_rows
            or source.drops_rows
            or (use_target and (source.has_weights or source.lacks_targets))
            for source in self._filled
        )
        self.found = Findings()  # views share them

    def __enter__(self) -> "Dataset":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Dataset of {self.n_rows:,} rows and {self.n_features:,} features from {self.name}>"

    def close(self) -> None:
        for source in self.sources:
            source.close()
        self._readers = []

    def spans(self, max_bytes: int, max_rows: int | None = None) -> list[Span]:
        """All rows, in order, in runs of at most `max_bytes` (or of one row)."""
        return [
            Span(first + start, first + stop)
            for first, source in zip(self._starts, self._filled, strict=True)
            for start, stop in pairwise(source.cuts(int(max_bytes), max_rows or sys.maxsize))
        ]

    def read(self, span: Span) -> Chunk:
        """These rows. All is checked but the finiteness of X: see `require_finite`."""
        number, start, stop = self._find(span)
        chunk = self._readers[number].read(start, stop)
        chunk.start = span.start
        if not self._use_target:
            chunk.y = chunk.weights = None
        if self.found.are_sound(*span):
            return chunk
        repaired = checked(chunk, self._filled[number], start, self._drop_missing)
        self.found.record(chunk, repaired, self._filled[number], start)
        if self.found.are_seen(0, self.n_rows):
            self._require_weight()
        return repaired

    def chunks(self, max_bytes: int | None = None, threads: int = 1) -> Iterator[Chunk]:
        """Every row in order. A chunk's pages are released when the next is asked for."""
        for chunk in in_order(self.read, self.spans(max_bytes or self.resources.chunk_bytes), threads):
            yield chunk
            self.release(Span(chunk.start, chunk.start + chunk.n_rows))

    def side(self, span: Span) -> Any:
        """The columns of `ReadOptions.keep` in these rows, as an Arrow table. Dropped rows are among them."""
        number, start, stop = self._find(span)
        return self._readers[number].side(start, stop)

    def viewed(self, expansion: "Expansion", schema: Schema | None = None) -> Self:
        """The same coded rows under another expansion. The view ends when this data set does.

        `self.schema` must have an encoder; without one, the rows are their own coded form.
        """
        view = copy.copy(self)
        view.schema = schema or Schema(expansion.n_features)
        view._use([source.viewed(expansion, view.schema) for source in self._filled])  # type: ignore[attr-defined]
        return view

    def compact(self, effects: bool = False) -> Self:
        """A view with a few dense features for each category and time: see `Encoder.compact`."""
        if self.schema.encoder is None:
            return self
        from .encoding.expansion import TermExpansion

        encoder = self.schema.encoder.compact(effects)
        return self.viewed(TermExpansion(encoder), self.schema.with_encoder(encoder))

    def encoded_again(self, model: Schema | None, training: "Rows | None" = None) -> "Dataset":
        """The same table under a model's encoder, or under a new one. It ends when this data set does."""
        from .encoding.decision import encoded

        sources = encoded(self.raw_sources(), self.options, self.resources, model, training=training)
        return self.with_sources(sources, self.resources)

    def raw_sources(self) -> list[Source]:
        """Copies of the sources from before any encoder. Closing them closes nothing."""
        raw = [copy.copy(getattr(each, "raw", each)) for each in self.sources]
        for each in raw:
            each.on_close = None
        return raw

    def with_sources(
        self, sources: Sequence[Source], resources: Resources, use_target: bool = True
    ) -> "Dataset":
        """A data set of the same files and options, whose rows come from these sources."""
        dataset = Dataset(sources, resources, self.options, self.paths, use_target)
        dataset.files = self.files
        return dataset

    def _use(self, sources: Sequence[Source]) -> None:
        self.sources = self._filled = tuple(sources)
        self._readers, self.n_features = list(sources), self.schema.n_features
        self.n_values = sum(source.n_values for source in sources)
        self.nbytes = sum(source.nbytes for source in sources)
        self.sparse = any(source.sparse for source in sources)

    def release(self, span: Span) -> None:
        """Drop the mapped pages of these rows. Chunks of them stay valid."""
        number, start, stop = self._find(span)
        self._readers[number].release(start, stop)

    def prefetch(self, span: Span) -> None:
        number, start, stop = self._find(span)
        self._readers[number].prefetch(start, stop)

    def reuse(self) -> None:
        """Prepare for many passes: decode slow sources once, and convert others once if there is room."""
        fits = self.nbytes <= self.resources.room
        for number, source in enumerate(self._readers):
            if source.slow or (fits and source.copied and source.nbytes > _QUICKLY_COPIED):
                self._readers[number] = spooled(source, self.resources, fits)

    def require_finite(self, chunk: Chunk) -> None:
        """Raise an error that names the row and column if X holds NaN or infinity."""
        number = bisect_right(self._starts, chunk.start) - 1
        require_finite(chunk, self._filled[number], chunk.start - self._starts[number])

    def locate(self, row: int) -> str:
        """A row's place, for a message."""
        number = bisect_right(self._starts, row) - 1
        return self._filled[number].locate(row - self._starts[number])

    def require_unchanged(self) -> None:
        """Raise an error if a file has changed. Mapped rows are sound only if this passes after their use."""
        for source in self._filled:
            source.require_unchanged()

    def require_features(self) -> None:
        for source in self._filled:
            if source.fault:
                raise source.fault

    def require_open(self) -> None:
        if not self._readers:
            raise ValueError("the data set is closed")

    def require_target(self) -> None:
        require_target(self._filled)

    def blame(self) -> str:
        """The columns with the most missing values so far, as a clause that can end a message."""
        worst = [
            f"{self._column_name(column)} ({count:,})" for column, count in self.found.missing.most_common()
        ]
        return f", in {listing(worst, 3, str)}" if worst else ""

    @property
    def n_dropped(self) -> int:
        """The rows dropped for missing values, among those read so far."""
        return self.found.n_dropped

    @property
    def n_skipped(self) -> int:
        """Empty rows of text tables that are not among `n_rows`."""
        return sum(source.n_skipped for source in self.sources)

    @property
    def filled(self) -> Counter[str]:
        """The gaps that are filled, by column."""
        return sum((Counter(source.filled) for source in self.sources), Counter())

    @property
    def new_levels(self) -> Counter[str]:
        """The cells whose level has no feature of its own, by column."""
        return sum((Counter(source.new_levels) for source in self.sources), Counter())

    def repairs(self) -> dict[str, Any]:
        """`filled` and `new_levels`, if there are any, for a report."""
        found = {"filled": self.filled, "new_levels": self.new_levels}
        return {name: dict(counts) for name, counts in found.items() if counts}

    @property
    def layout(self) -> str:
        """How the files were read, in words."""
        return "; ".join(dict.fromkeys(source.layout for source in self._filled))

    def describe(self) -> dict[str, Any]:
        names = self.schema.raw_columns().feature_names
        return {
            "rows": self.n_rows,
            "features": self.n_features,
            "values": self.n_values,
            "sparse": self.sparse,
            "layout": self.layout,
            "read": "; ".join(dict.fromkeys(source.access for source in self._filled)),
            "dataset": self.schema.features,
            "target": self.schema.target if self.has_target else None,
            "targets": self.n_targets if self.has_target else 0,
            "target_names": list(self.schema.targets) if self.has_target and self.schema.targets else None,
            "weights": self.schema.weights,
            "feature_names": names and list(names),
            "zero_based": self.schema.zero_based,
            "convert_helps": any(source.slow or source.convert_helps for source in self._filled),
        }

    @property
    def name(self) -> str:
        more = len(self.sources) - 1
        return self.sources[0].name + (f" (and {more} more)" if more else "")

    def _find(self, span: Span) -> tuple[int, int, int]:
        """The number of a span's source, and the span's start and stop within that source."""
        self.require_open()
        number = bisect_right(self._starts, span.start) - 1
        start, stop = span.start - self._starts[number], span.stop - self._starts[number]
        if not 0 <= start < stop <= self._filled[number].n_rows:
            raise IndexError(f"{span} is not a run of rows within one source")
        return number, start, stop

    def _column_name(self, column: int | str) -> str:
        if isinstance(column, str):
            return f"the {column}"
        if self.schema.encoder:
            return repr(self.schema.encoder.columns[column].name)
        if self.schema.feature_names:
            return repr(self.schema.feature_names[column])
        if self.schema.column_roles or self.schema.sep:
            return column_names(self.schema)[column]
        return f"feature {self.schema.label(column)}"

    def _require_weight(self) -> None:
        """Refuse data in which no row has a weight. Call it once all rows have been read."""
        if self.has_target and not self.found.any_weight:
            if self.found.n_dropped == self.n_rows:
                names = self.schema.raw_columns().feature_names or ()
                empty = [name for j, name in enumerate(names) if self.found.missing[j] == self.n_rows]
                remedy = f"; leave out what is empty with {drop_option(empty)}" if empty else ""
                if self.schema.target and self.found.missing["target"] == self.n_rows:
                    remedy = f"; {self.schema.target!r} is empty, so name another with --target"
                raise DataError(f"{self.name}: every row has a missing value{self.blame()}{remedy}")
            raise DataError(f"{self.name}: all the weights are zero; at least one must be non-zero")


def require_target(sources: Sequence[Source]) -> None:
    for source in sources:
        if source.n_rows and not source.has_target:
            if targets := source.schema.targets:
                raise DataError(
                    f"{source.name} must have numbers in all of the model's targets, {listing(targets)}; "
                    "if it calls them all otherwise, list them in that order in --target"
                )
            raise DataError(f"{source.name}: {source.no_target}")


def common_target_count(sources: Sequence[Source]) -> int:
    first = sources[0]
    for source in sources:
        if source.n_targets != first.n_targets:
            raise DataError(
                f"{source.name} has {source.n_targets:,} targets, but {first.name} has {first.n_targets:,}"
            )
    return first.n_targets
