"""What every format provides, and how it is told what to read."""

import re
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any

from ..errors import ParameterError
from ..system.resources import Resources
from ..system.threads import Result, in_order
from .chunk import Array, Chunk
from .encoding.encoder import CATEGORY, Encoder
from .raw.spellings import Spellings

MAX_FEATURES = 2**31 - 1
FORMATS = ("csv", "tsv", "libsvm", "parquet", "feather", "hdf5", "zarr", "npy", "npz")
WHITESPACE = "whitespace"  # as a separator: any run of spaces and tabs
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "\\s+": WHITESPACE}


@dataclass(frozen=True)
class Schema:
    """What a model keeps in order to read later data the way it read the training data.

    With an `encoder`, the count and the names are those of its features, and `raw` has the table's own.
    """

    n_features: int
    feature_names: tuple[str, ...] | None = None
    target: str | None = None  # a column or an HDF5 dataset, or several joined by commas
    features: str | None = None  # the HDF5 dataset or group
    weights: str | None = None
    zero_based: bool | None = None  # None unless the rows came from LIBSVM text
    integer_labels: bool = False  # the columns were a frame's 0, 1, 2..., by which other frames are matched
    # How a table was read. Schemas that differ only in these describe the same columns.
    header: bool | None = field(default=None, compare=False)  # None unless the user said
    sep: str | None = field(default=None, compare=False)
    decimal_comma: bool = field(default=False, compare=False)
    partitions: tuple[str, ...] = field(default=(), compare=False)  # features that came from folder names
    # Without a header: each column's feature number, or "target", "weights" or "dropped".
    column_roles: tuple[int | str, ...] | None = field(default=None, compare=False)
    missing_values: tuple[str, ...] = ()  # the user's own codes for a gap
    categorical: tuple[int, ...] = field(default=(), compare=False)  # raw columns that are read as labels
    # Without an encoder, what stands in for a gap in each column. It is () until a fit has found the means,
    # and None if gaps are errors, as in a matrix.
    fills: tuple[float, ...] | None = field(default=None, compare=False)
    encoder: Encoder | None = None
    named_columns: bool = True  # whether the encoder's columns had names of their own
    targets: tuple[str, ...] = ()  # the targets' names, if there are several and they have any

    @property
    def raw(self) -> "Schema":
        """The columns to read. Those that are unused are among them only if columns go by position."""
        return self.raw_columns(not self.named_columns)

    def raw_columns(self, with_unused: bool = True) -> "Schema":
        if self.encoder is None:
            return self
        columns = self.encoder.columns if with_unused else self.encoder.used
        names = tuple(column.name for column in columns) if self.named_columns else None
        labels = tuple(j for j, column in enumerate(columns) if column.kind == CATEGORY)
        return replace(
            self,
            n_features=len(columns),
            feature_names=names,
            categorical=labels,
            encoder=None,
            named_columns=True,
        )

    def with_encoder(self, encoder: Encoder) -> "Schema":
        """The schema of the features that an encoder makes of these columns."""
        named = self.named_columns if self.encoder else self.feature_names is not None
        names = tuple(encoder.feature_names())
        return replace(self, n_features=len(names), feature_names=names, encoder=encoder, named_columns=named)

    def with_targets(self, columns: Sequence[str]) -> "Schema":
        """The schema with these columns, which may be none, as its targets."""
        several = tuple(columns) if len(columns) > 1 else ()
        return replace(self, target=",".join(columns) if columns else None, targets=several)

    def label(self, feature: int) -> str | int:
        """A feature's name, or else its index: as LIBSVM text wrote it, or from 0."""
        names = self.feature_names
        return names[feature] if names else int(feature) + (self.zero_based is False)

    def to_dict(self) -> dict[str, Any]:
        return asdict(replace(self, feature_names=None) if self.encoder else self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Schema":
        tuples: dict[str, Any] = {
            name: tuple(each) for name, each in fields.items() if isinstance(each, list)
        }
        schema = cls(**fields | tuples)
        if not isinstance(stored := fields.get("encoder"), dict):
            return schema
        encoder = Encoder.from_dict(stored)
        encoder.check()
        return schema.with_encoder(encoder)


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading. None leaves a choice to the reader."""

    features: str | tuple[str, ...] | None = None  # an HDF5 dataset, or columns
    target: str | tuple[str, ...] | None = None  # columns, HDF5 datasets, or a .npy file
    weights: str | None = None
    drop: tuple[str, ...] = ()
    missing: str | None = None  # by default "fill" for a table, and "error" for a matrix
    zero_based: bool | None = None
    n_features: int | None = None
    header: bool | None = None
    format: str | None = None
    sep: str | None = None
    categorical: tuple[str, ...] = ()
    missing_values: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()  # columns of any role or none, for `Dataset.side`
    groups: str | None = None  # a column by which rows are split. It is a feature only if it is named as one
    time: str | None = None  # a column by which rows are split in time. It stays a feature
    partitions: tuple[str, ...] = ()  # set by `with_partitions`, not by the user

    def __post_init__(self) -> None:
        if isinstance(self.target, tuple) and len(set(self.target)) < 2:
            object.__setattr__(self, "target", self.target[0] if self.target else None)
        if self.header is not None and not isinstance(self.header, bool):
            raise ParameterError(f"header must be True, False or None, not {self.header!r}")
        if self.format not in (None, *FORMATS):
            raise ParameterError(f"format must be one of {', '.join(FORMATS)}, not {self.format!r}")
        if self.sep is not None:
            object.__setattr__(self, "sep", _separator(self.sep))
        if self.missing not in (None, "error", "drop", "fill"):
            raise ParameterError(f'missing must be "error", "drop" or "fill", not {self.missing!r}')
        codes = (code.strip() for text in self.missing_values for code in text.split(","))
        object.__setattr__(self, "missing_values", tuple(dict.fromkeys(filter(None, codes))))
        if self.groups is not None and self.time is not None:
            raise ParameterError("rows are split by --groups or by --time, not by both; leave one out")
        if (column := self.groups or self.time) and column not in self.keep:
            object.__setattr__(self, "keep", (*self.keep, column))
            labels = {name for text in self.categorical for name in (text, *text.split(","))}
            if self.groups and not self.features and column not in labels:
                object.__setattr__(self, "drop", (*self.drop, column))
        if self.n_features is not None and not 1 <= self.n_features <= MAX_FEATURES:
            raise ParameterError(f"n_features must be from 1 to {MAX_FEATURES:,}, not {self.n_features}")


def _separator(text: str) -> str:
    sep = _SEPARATOR_NAMES.get(text, text)
    if sep != WHITESPACE and not re.fullmatch(r'(?![A-Za-z0-9"+.\r\n-])[\x01-\x7f]', sep):
        raise ParameterError(
            "sep must be tab, space, whitespace, or one ASCII character that is not a letter, "
            f"a quote or part of a number, not {text!r}"
        )
    return sep


class Source(ABC):
    """The rows of one file or array, with random access from any thread. `Dataset` checks the values."""

    name: str  # how errors refer to it: a path, or "X"
    schema: Schema
    n_rows: int
    n_values: int
    nbytes: int  # the size of all its chunks, as read
    sparse: bool
    has_target: bool
    has_weights: bool
    n_targets: int = 1
    target_size: int = 8  # bytes in each target value; several targets may be float32
    layout: str = "array"  # for `info`: what the file is
    access: str = "in memory"  # for `info`: how it is read
    slow: bool = False  # worth decoding into a spool before many passes
    copied: bool = False  # each reading converts or transposes its rows
    convert_helps: bool = False
    trusted: bool = False  # its CSR indices are known to be in range and not repeated
    on_close: Callable[[], None] | None = None
    no_target: str = "it has no target; name one with --target"
    missing_remedy: str = 'fill it in, or skip such rows with --missing drop (missing="drop" in open_dataset)'
    has_empty_rows: bool = False  # rows that are NaN throughout, which are dropped whatever `missing` is
    empty_rows: Array | None = None  # their numbers, if known; other rows may be NaN in all that is used
    n_skipped: int = 0  # empty rows that were left out; to predict, the file must be opened with the model
    is_table: bool = False  # its columns have types of their own, and their gaps are filled by default
    is_raw: bool = False  # it gives no chunks until it is encoded
    fault: Exception | None = None  # why no encoder could be learned, though a model's may apply
    has_gaps: bool | None = None  # NaN among the features; None if that is not known
    lacks_targets: bool = False  # some rows lack a target. Those that lack all are dropped
    drops_rows: bool = False  # its chunks may come with dropped rows
    filled: Mapping[str, int] = {}  # the gaps that are filled, by column
    new_levels: Mapping[str, int] = {}  # cells with a level that has no feature of its own, by column
    spellings: Spellings | None = None  # reads a text table's columns again, as text
    side_schema: Any = None  # the Arrow schema of `side`

    @abstractmethod
    def read(self, start: int, stop: int) -> Chunk:
        """A new chunk of these rows."""

    @abstractmethod
    def cuts(self, max_bytes: int, max_rows: int) -> list[int]:
        """Rising row numbers from 0 to `n_rows`. Only a single row may exceed `max_bytes`."""

    def runs(self, max_bytes: int) -> list[tuple[int, int]]:
        """The start and the stop of each run of rows between the `cuts`."""
        return list(pairwise(self.cuts(max_bytes, sys.maxsize)))

    def scan(self, function: Callable[[int, int], Result], resources: Resources) -> Iterator[Result]:
        """function(start, stop) for each run of rows, on threads and in order. Each run is then released."""

        def visit(run: tuple[int, int]) -> Result:
            result = function(*run)
            self.release(*run)
            return result

        runs = self.runs(resources.chunk_bytes)
        return in_order(visit, runs, resources.threads if len(runs) > 1 else 1)

    def cells(self, start: int, stop: int) -> tuple[list[Array], list[Array]]:
        """The features and the target of these rows, in whatever arrays are quickest to get."""
        chunk = self.read(start, stop)
        return [chunk.values], [] if chunk.y is None else [chunk.y]

    def side(self, start: int, stop: int) -> Any:
        """The columns of `ReadOptions.keep` as they stand in these rows, as an Arrow table."""
        raise NotImplementedError(f"{self.name} keeps no columns")

    def count_missing(self, chunk: Chunk, start: int) -> Counter[int | str]:
        """What is missing in these rows, as they were read: by column number, "target" and "weights"."""
        return chunk.count_missing()

    def release(self, start: int, stop: int) -> None:  # noqa: B027
        """Give back the memory that reading these rows took."""

    def prefetch(self, start: int, stop: int) -> None:  # noqa: B027
        """Start to read these rows from the disk."""

    def require_unchanged(self) -> None:  # noqa: B027
        """Raise an error if a file has changed, so that rows which were read from it may be wrong."""

    def close(self) -> None:
        if self.on_close:
            self.on_close()

    def locate(self, row: int) -> str:
        """A row's place, for an error message."""
        return row_place(self.name, row)


def row_place(name: str, row: int) -> str:
    return f"{name}, row {row} (counting from 0)"


def listing(names: Any, most: int = 12, show: Callable[[Any], str] = repr) -> str:
    """The first few names, and a count of the rest, for a message."""
    names = list(names)
    shown = ", ".join(map(show, names[:most])) or "none"
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def excerpt(text: str) -> str:
    """Text from a file, fit for a message."""
    return repr(text if len(text) <= 40 else text[:40] + "...")
