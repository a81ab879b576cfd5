"""The named arrays of a file or a store: what each holds, how a name finds one, and how it opens."""

import posixpath
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...errors import DataError
from ...system.urls import redacted
from ..columns.matching import ColumnFinder, split_names, target_order
from ..source import Schema, listing
from ..storage.stored import Columns, Pick, Stored

CATEGORICAL = "is categorical, and regression needs numbers"
Shape = tuple[int, ...]
# A table's columns in order. Each is where to find its numbers, or what it holds instead.
Table = list[tuple[str, Pick | str]]


@dataclass
class Entry:
    """An array, sparse matrix or table in a file, not yet opened."""

    kind: str  # "array", "sparse", "table", or "refused"
    shape: tuple[int, ...] = ()
    layout: str = ""  # in words; if refused, the reason
    # A Stored (whose axes are swapped if asked), the three CSR arrays, or a Table.
    open: Callable[..., Any] = field(default=lambda: None)
    names: Callable[[], tuple[str, ...] | None] = field(default=lambda: None)
    column: str | None = None  # the name that it had before `convert`
    origin: dict[str, Any] = field(default_factory=dict)  # further fields of the Schema that `convert` kept
    guessable: bool = True  # False if it is used only when named
    parts: tuple[str, ...] = ()  # the vectors that were joined to make this table

    @property
    def length(self) -> int | None:
        """Its length if it is a vector, whether a row or a column."""
        if self.kind != "array" or not self.shape:
            return None
        size = int(np.prod(self.shape))
        return size if size == self.shape[0] or self.shape == (1, size) else None


def refused(reason: str) -> Entry:
    return Entry("refused", layout=reason)


def text_entry() -> Entry:
    return Entry("refused", layout="holds text or objects", guessable=False)


def is_enumeration(dtype: np.dtype[Any]) -> bool:
    return "enum" in (dtype.metadata or ())  # how h5py marks the codes of an HDF5 enumeration


def record_columns(records: Stored) -> Table:
    """The columns of a structured array. A field that is itself an array gives several."""
    table: Table = []
    for name in records.dtype.names or ():
        kind = records.dtype[name]
        if kind.base.kind not in "fiub":
            table.append((name, "text" if kind.base.kind in "SUO" else str(kind)))
            continue
        if is_enumeration(kind.base):
            table.append((name, "categories"))
            continue
        for j in range(int(np.prod(kind.shape))):
            table.append((f"{name}[{j}]" if kind.shape else name, (records, (name, j))))
    return table


class Entries:
    """A file's entries, in `by_path`. `text in entries` says whether a name means exactly one of them.

    An entry also answers to the last part of its path, and to the name that it had before `convert`.
    """

    def __init__(self, path: str, by_path: dict[str, Entry]):
        self._path, self.by_path = path, dict(by_path)
        self._index_aliases()

    def __contains__(self, text: object) -> bool:
        return isinstance(text, str) and self.find(text) is not None

    def __getitem__(self, name: str) -> Entry:
        return self.by_path[name]

    def find(self, text: str | tuple[str, ...] | None) -> str | None:
        """The path of the one entry that a name means, if there is one."""
        if not isinstance(text, str):
            return None
        if (name := text.strip("/")) in self.by_path:
            return name
        found = {self._owners[j] for j in self._aliases.all(name)}
        return found.pop() if len(found) == 1 else None

    def find_given(self, text: str | tuple[str, ...] | None, option: str) -> str | None:
        """`find`, for the value of an option. If it has one, the entry must exist."""
        name = self.find(text)
        if text is not None and name is None:
            raise self.lacks(
                next((each for each in split_names(text, self) if each not in self), str(text)), option
            )
        return name

    def usable(self, name: str) -> Entry:
        """The entry, or the error that says why it is refused."""
        if self[name].kind == "refused":
            raise DataError(f"{self._path}: {name or 'it'} {self[name].layout}")
        return self[name]

    def add_table(self, name: str, parts: Sequence[str], shape: Shape, columns: Callable[[], Table]) -> None:
        """Add a table that is made of these vectors."""
        self.by_path[name] = Entry(
            "table", shape, "vectors as columns", columns, guessable=False, parts=tuple(parts)
        )
        self._index_aliases()

    def join_targets(self, asked: str | tuple[str, ...]) -> str | None:
        """If these names mean several vectors, or a group of vectors, add their table and give its name."""
        labels: Sequence[str] = split_names(asked, self)
        joined, names = ",".join(labels), [name for name in map(self.find, labels) if name is not None]
        if len(labels) == 1 and not names:  # such as a data frame in AnnData's obsm
            joined = joined.strip("/")
            within = [name for name in self.by_path if posixpath.dirname(name) == joined]
            names = [name for name in within if posixpath.basename(name) != "_index"]
            labels = list(map(posixpath.basename, names))
        elif len(names) != len(labels) or len(names) < 2:
            return None
        if not names:
            return None

        def columns() -> Table:
            shape = (self.usable(names[0]).length or self[names[0]].shape[0],)
            return [(label, (self.vector(name, shape), 0)) for label, name in zip(labels, names, strict=True)]

        self.add_table(joined, names, (), columns)
        return joined

    def vector(self, name: str, features: Shape) -> Stored:
        """Open an entry that must have one number for each row of features of this shape."""
        entry = self.usable(name)
        if entry.kind == "table" and entry.shape[0] == features[0]:
            (_, pick), *others = entry.open()
            if others or isinstance(pick, str):
                raise DataError(f"{self._path}: {name} must have one column, of numbers")
            return Columns([pick])
        if entry.kind == "sparse":
            raise DataError(f"{self._path}: {name} is a sparse matrix, and can only be the features")
        if entry.length != features[0]:
            hint = "; are the features stored transposed?" if features[1:] == (entry.length,) else ""
            raise DataError(
                f"{self._path}: the features have {features[0]} rows, but {name} has the shape "
                f"{entry.shape}; it must hold one number for each row{hint}"
            )
        vector: Stored = entry.open(entry.shape[0] != entry.length)
        return vector

    def targets(
        self, name: str, features: Shape, model: Schema | None, labels: tuple[str, ...] = ()
    ) -> tuple[Stored, tuple[str, ...]]:
        """Open the targets, in a model's order, and give their names. `labels` name a matrix's columns."""
        entry = self.usable(name)
        picks: list[Any]
        if entry.kind == "table":
            table: Table = entry.open()
            labels, picks = tuple(label for label, _ in table), [pick for _, pick in table]
            if text := [label for label, pick in table if isinstance(pick, str)]:
                raise DataError(f"{self._path}: {name} must hold numbers, but {listing(text)} do not")
            targets: Stored = Columns(picks)
        elif (
            entry.kind == "array" and len(entry.shape) == 2 and entry.shape[0] == features[0] != entry.length
        ):
            targets = entry.open()
            labels = labels if len(labels) == targets.width else ()
            picks = [(targets, j) for j in range(targets.width)]
        else:
            return self.vector(name, features), ()
        listed = bool(entry.parts) and name == ",".join(labels)
        if order := model and target_order(f"{self._path}: {name}", labels, model.targets, listed):
            return Columns([picks[j] for j in order]), tuple(labels[j] for j in order)
        return targets, labels if len(labels) > 1 else ()

    def target_columns(self, name: str, features: Shape, model: Schema | None) -> Table:
        """`targets`, as the columns of a table."""
        targets, labels = self.targets(name, features, model)
        numbered = [name] if targets.width == 1 else [f"{name}[{j}]" for j in range(targets.width)]
        return [(label, (targets, j)) for j, label in enumerate(labels or numbered)]

    def lacks(self, text: str, option: str) -> DataError:
        return DataError(
            f"{self._path} has no {redacted(text)!r} for {option}; it has {self.listed(self.by_path)}"
        )

    def listed(self, names: Iterable[str]) -> str:
        """These entries with their shapes, for a message."""
        entries = ((name, self[name]) for name in names)
        shown = [f"{name} {f'(it {e.layout})' if e.kind == 'refused' else e.shape}" for name, e in entries]
        return listing(shown, show=str)

    def _index_aliases(self) -> None:
        aliases = [
            (alias, name)
            for name, entry in self.by_path.items()
            for alias in {name, posixpath.basename(name), entry.column or name}
        ]
        self._owners = [name for _, name in aliases]
        self._aliases = ColumnFinder(self._path, [alias for alias, _ in aliases])
