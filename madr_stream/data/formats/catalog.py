"""Finding the features and the target among the named arrays of a file."""

import posixpath
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...errors import DataError
from ...system.identity import WatchedFile
from ...system.urls import redacted
from ..columns.matching import ColumnFinder, split_names, target_order
from ..columns.roles import choose_roles, require_not_features, require_numbers
from ..columns.selection import chosen_columns
from ..source import ReadOptions, Schema, Source, listing
from ..storage.matrix import CsrSource, DenseSource, MatrixSource, TableSource
from ..storage.stored import Columns, Pick, Stored

_FEATURES = ("x", "data", "features")
_TARGETS = ("y", "label", "labels", "target", "targets")
_WEIGHTS = "sample_weight"
USUAL_NAMES = ("X", *_FEATURES, *_TARGETS, _WEIGHTS)
_JOINED = "vectors as columns"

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

    @property
    def length(self) -> int | None:
        """Its length if it is a vector, whether a row or a column."""
        if self.kind != "array" or not self.shape:
            return None
        size = int(np.prod(self.shape))
        return size if size == self.shape[0] or self.shape == (1, size) else None


def refused(reason: str) -> Entry:
    return Entry("refused", layout=reason)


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


class Catalog:
    """A file's entries, among which the options, a model's schema or the usual names choose.

    `files` are those that opening the entries reads. The source refuses to be read once one has changed.
    """

    def __init__(
        self,
        path: str,
        entries: dict[str, Entry],
        options: ReadOptions,
        model: Schema | None,
        need_target: bool,
        files: Iterable[WatchedFile],
    ):
        self._path, self._options, self._model = path, options, model
        self._use(entries)
        self._target_parts: list[str] = []
        self._need_target, self._files = need_target, files
        if options.target:
            self._options = replace(options, target=self._gather_targets(options.target) or options.target)
        elif model and model.target:
            self._gather_targets(model.target)

    def _gather_targets(self, asked: str | tuple[str, ...]) -> str | None:
        """Add a table of the vectors that these names mean, or of those in this group, and give its name."""
        pieces = split_names(asked, self)
        names = [name for name in map(self._lookup, pieces) if name is not None]
        joined, labels = ",".join(pieces), list(pieces)
        if len(pieces) == 1 and not names:  # such as a data frame in AnnData's obsm
            group = joined.strip("/")
            within = [name for name in self._entries if posixpath.dirname(name) == group]
            names = [name for name in within if posixpath.basename(name) != "_index"]
            joined, labels = group, list(map(posixpath.basename, names))
        elif len(names) != len(pieces) or len(names) < 2:
            return None
        if not names:
            return None

        def table() -> Table:
            first = Entry("array", (self._usable(names[0]).length or self._entries[names[0]].shape[0],))
            return [
                (label, (self._vector(name, first), 0)) for label, name in zip(labels, names, strict=True)
            ]

        self._target_parts = names
        self._use(self._entries | {joined: Entry("table", (), _JOINED, table, guessable=False)})
        return joined

    def _use(self, entries: dict[str, Entry]) -> None:
        # An entry also answers to the last part of its path, and to the name that it had before `convert`.
        aliases = [
            (alias, name)
            for name, entry in entries.items()
            for alias in {name, posixpath.basename(name), entry.column or name}
        ]
        self._entries, self._owners = entries, [name for _, name in aliases]
        self._aliases = ColumnFinder(self._path, [alias for alias, _ in aliases])

    def __contains__(self, text: object) -> bool:
        return isinstance(text, str) and self._lookup(text) is not None

    def source(self, y: Stored | None = None, w: Stored | None = None) -> Source:
        """The features, with the target and the weights if they are there, or else with `y` and `w`."""
        name, columns = self._find_features()
        entry = self._usable(name)
        if entry.kind == "table":
            if y or w:
                raise DataError(f"{self._path}: {name} is a table, so name its target and weights")
            return self._table_source(name, entry, columns)
        target, weights, no_target = self._find_vectors(name, entry)
        target, weights = None if y else target, None if w else weights
        if target is None and y is None and self._need_target:
            raise DataError(f"{self._path}: {no_target}")
        y, labels = (y, ()) if target is None else self._targets(target, entry)
        w = w if weights is None else self._vector(weights, entry)
        width = int(np.prod(entry.shape[1:]))
        if not width:
            raise DataError(f"{self._path}: {name} has no columns")
        names = entry.names()
        target, weights = (key and (self._entries[key].column or key) for key in (target, weights))
        schema = Schema(width, names if names and len(names) == width else None, target, name, weights)
        schema = Schema.from_dict(vars(schema) | entry.origin | {"targets": labels})
        place = f"{self._path}: {name}" if name else self._path
        source: MatrixSource
        if entry.kind == "sparse":
            source = CsrSource(place, schema, entry.open(), y, w)
            if source.n_rows != entry.shape[0]:
                raise DataError(f"{place} has {entry.shape[0]} rows, but its offsets are for {source.n_rows}")
        else:
            source = DenseSource(place, schema, entry.open(), y, w)
        source.layout, source.no_target = entry.layout, no_target
        source.watch(self._files)
        named_by_model = self._model and self._model.feature_names
        return source if named_by_model else chosen_columns(source, columns, self._options.drop)

    def _find_features(self) -> tuple[str, tuple[str, ...] | None]:
        """The entry that holds the features, and any columns of it that were asked for."""
        asked = self._options.features
        parts = (asked,) if isinstance(asked, str) else asked or ()
        if len(parts) == 1 and (name := self._lookup(parts[0])) is not None:
            return name, None
        pieces = split_names(parts, self)
        if not parts and self._model and (remembered := self._model.features) is not None:
            if remembered in self._entries:
                return remembered, None
            pieces = split_names(remembered, self) if "," in remembered else ()
        names = [name for name in map(self._lookup, pieces) if name is not None]
        if names and len(names) == len(pieces):
            return self._join(names), None
        if parts and names and self._entries[names[0]].kind == "table":  # a table, then columns of it
            return names[0], tuple(piece for piece in pieces if self._lookup(piece) != names[0])
        name = self._guess_features(parts)
        if parts and self._entries[name].kind != "table" and not self._entries[name].names():
            raise self._lacks(parts[0], "--features")
        return name, parts or None

    def _guess_features(self, asked: tuple[str, ...]) -> str:
        taken = {self._lookup(self._options.target), *self._target_parts, self._lookup(self._options.weights)}
        entries = {name: entry for name, entry in self._entries.items() if name not in taken}
        named = [name for name, entry in entries.items() if _base(name) in _FEATURES and entry.guessable]
        matrices = [
            name
            for name, entry in entries.items()
            if entry.guessable and entry.kind != "refused" and entry.length is None
        ]
        top = [name for name in named if "/" not in name]
        for found in (top, named, matrices, list(entries)):
            if len(found) == 1 and (entries[found[0]].guessable):
                return found[0]
        if asked:
            raise self._lacks(asked[0], "--features")
        if not matrices:
            raise DataError(
                f"{self._path} holds no matrix of numbers; it has {self._shapes(entries)}. "
                "To use vectors as columns, list them: --features A,B --target C"
            )
        raise DataError(
            f"{self._path}: the features could be any of {self._shapes(matrices)}; choose with --features"
        )

    def _find_vectors(self, features: str, matrix: Entry) -> tuple[str | None, str | None, str]:
        """The names of the target and the weights, and the reason if there is no target."""
        if self._model and not self._need_target:
            return None, None, ""
        target, no_target = self._find_target(features, matrix)
        weights = self._named(self._options.weights, "--weights") or self._remembered("weights", features)
        if weights is None and _sibling(features, _WEIGHTS) in self._entries:
            weights = _sibling(features, _WEIGHTS)
        parts = self._target_parts if target and self._entries[target].layout == _JOINED else [target]
        require_not_features(self._path, [name for name in features.split(",") if name in (*parts, weights)])
        return target, weights, no_target

    def _find_target(self, features: str, matrix: Entry) -> tuple[str | None, str]:
        """The target's name, or else why there is none."""
        if name := self._named(self._options.target, "--target") or self._remembered("target", features):
            return name, ""
        taken = (*features.split(","), self._lookup(self._options.weights))
        others = [name for name in self._entries if name not in taken and _base(name) != _WEIGHTS]
        named = self._paired(features, others)
        fitting = [name for name in others if self._entries[name].length == matrix.shape[0]]
        guessable = [name for name in fitting if self._entries[name].guessable]
        found = [name for name in named if self._entries[name].kind != "refused"] or named or guessable
        if len(found) == 1 and self._entries[found[0]].kind == "refused":
            return None, f"{found[0]} {self._entries[found[0]].layout}; choose another target with --target"
        if len(found) == 1:
            return found[0], ""
        if found or fitting:
            return None, f"the target could be any of {self._shapes(found or fitting)}; choose with --target"
        hint = f" (the file has {self._shapes(others)})" if others else ""
        return None, (
            f"there is no target, since no vector of numbers has {matrix.shape[0]} elements{hint}; "
            "give one with --target, which may also be a .npy file"
        )

    def _paired(self, features: str, names: list[str]) -> list[str]:
        """The usual names of a target, beside these features. "X_train" goes with "y_train"."""
        stem = "|".join(_FEATURES)
        pattern = rf"^({stem})(?=[^a-z]|train|test|val|$)|(?<=[^a-z])({stem})$"
        beside = [name for name in names if name != features and _sibling(name, "") == _sibling(features, "")]
        paired = {re.sub(pattern, word, _base(features)) for word in _TARGETS}
        return [name for name in beside if _base(name) in paired] or [
            n for n in beside if _base(n) in _TARGETS
        ]

    def _remembered(self, role: str, features: str) -> str | None:
        """The model's name for this vector, unless other features than the model's were chosen here."""
        model = self._model
        if model is None or (model.features != features and model.features in self._entries):
            return None
        return self._lookup(getattr(model, role))

    def _targets(self, name: str, matrix: Entry) -> tuple[Stored, tuple[str, ...]]:
        """One target, or several and any names that they have. A model's come in its order."""
        entry, n_rows = self._usable(name), matrix.shape[0]
        picks: list[Any]
        if entry.kind == "table":
            table: Table = entry.open()
            labels, picks = tuple(label for label, _ in table), [pick for _, pick in table]
            if text := [label for label, pick in table if isinstance(pick, str)]:
                raise DataError(f"{self._path}: {name} must hold numbers, but {listing(text)} do not")
            targets: Stored = Columns(picks)
        elif entry.kind == "array" and len(entry.shape) == 2 and entry.shape[0] == n_rows != entry.length:
            targets = entry.open()
            labels = tuple(matrix.origin.get("targets", ())) if name == "y" else ()
            labels = labels if len(labels) == targets.width else ()
            picks = [(targets, j) for j in range(targets.width)]
        else:
            return self._vector(name, matrix), ()
        listed = entry.layout == _JOINED and name == ",".join(labels)
        order = self._model and target_order(f"{self._path}: {name}", labels, self._model.targets, listed)
        if order:
            return Columns([picks[j] for j in order]), tuple(labels[j] for j in order)
        return targets, labels if len(labels) > 1 else ()

    def _vector(self, name: str, matrix: Entry) -> Stored:
        entry = self._usable(name)
        if entry.kind == "table" and entry.shape[0] == matrix.shape[0]:
            (_, pick), *others = entry.open()
            if others or isinstance(pick, str):
                raise DataError(f"{self._path}: {name} must have one column, of numbers")
            return Columns([pick])
        if entry.kind == "sparse":
            raise DataError(f"{self._path}: {name} is a sparse matrix, and can only be the features")
        if entry.length != matrix.shape[0]:
            hint = "; are the features stored transposed?" if matrix.shape[1:] == (entry.length,) else ""
            raise DataError(
                f"{self._path}: the features have {matrix.shape[0]} rows, but {name} has the shape "
                f"{entry.shape}; it must hold one number for each row{hint}"
            )
        vector: Stored = entry.open(entry.shape[0] != entry.length)
        return vector

    def _join(self, names: list[str]) -> str:
        """Add a table whose columns are these vectors, and the target and weights if they can be found."""
        first = Entry("array", (self._usable(names[0]).length or 0,))
        joined = ",".join(names)
        target, weights, no_target = self._find_vectors(joined, first)
        if target is None and self._need_target:
            raise DataError(f"{self._path}: {no_target}")
        targets = dict(self._target_columns(target, first) if target else ())
        self._options = replace(self._options, features=tuple(names), target=tuple(targets), weights=weights)
        columns = {name: (self._vector(name, first), 0) for name in (*names, weights) if name is not None}
        table = list((columns | targets).items())
        self._use({joined: Entry("table", first.shape, _JOINED, lambda: table)})
        return joined

    def _target_columns(self, name: str, matrix: Entry) -> Table:
        targets, labels = self._targets(name, matrix)
        labels = labels or (
            (name,) if targets.width == 1 else tuple(f"{name}[{j}]" for j in range(targets.width))
        )
        return [(label, (targets, j)) for j, label in enumerate(labels)]

    def _table_source(self, name: str, entry: Entry, asked: tuple[str, ...] | None) -> MatrixSource:
        table: Table = entry.open()
        place, names = f"{self._path}: {name}" if name else self._path, [column for column, _ in table]
        options = self._options if entry.layout == _JOINED else replace(self._options, features=asked)
        if entry.layout != _JOINED and (self._need_target or not self._model):
            for role, key in self._vectors_beside(name, ColumnFinder(place, tuple(names))).items():
                if role == "target":
                    table += (more := self._target_columns(key, entry))
                    options = replace(options, target=tuple(label for label, _ in more))
                else:
                    table.append((key, (self._vector(key, entry), 0)))
                    options = replace(options, weights=key)
            names = [column for column, _ in table]
        holds = {j: pick for j, (_, pick) in enumerate(table) if isinstance(pick, str)}
        roles = choose_roles(place, names, options, self._model, _index_columns(table), holds)
        require_numbers(place, names, roles, holds, self._model)
        picks: list[Any] = [pick for _, pick in table]
        y, weights = ([picks[j] for j in each if j is not None] for each in (roles.targets, [roles.weights]))
        schema = replace(roles.schema, features=name)
        source = TableSource(place, schema, [picks[j] for j in roles.features], y, weights)
        source.layout = entry.layout
        source.watch(self._files)
        return source

    def _vectors_beside(self, table: str, columns: ColumnFinder) -> dict[str, str]:
        """A target and weights that are stored beside a table, rather than among its columns."""
        usual = {
            "target": self._paired(table, [n for n, entry in self._entries.items() if entry.guessable]),
            "weights": [name for name in self._entries if name == _sibling(table, _WEIGHTS)],
        }
        found = {}
        for role, names in usual.items():
            text = getattr(self._options, role) or getattr(self._model, role, None)
            if (text and not columns.absent(split_names(text, columns))) or (
                not text and any(name in columns for name in names)
            ):
                continue
            if getattr(self._options, role):
                names = list(filter(None, [self._lookup(text)]))
            elif remembered := self._remembered(role, table):
                names = [remembered]
            if len(names) > 1:
                raise DataError(f"{self._path}: choose one of {self._shapes(names)} with --{role}")
            if names and names[0] != table:
                found[role] = names[0]
        return found

    def _usable(self, name: str) -> Entry:
        entry = self._entries[name]
        if entry.kind == "refused":
            raise DataError(f"{self._path}: {name or 'it'} {entry.layout}")
        return entry

    def _lookup(self, text: str | tuple[str, ...] | None) -> str | None:
        """The one entry that a name means, if there is one."""
        if isinstance(text, tuple):
            return None
        if text is None or (name := text.strip("/")) in self._entries:
            return None if text is None else name
        found = {self._owners[j] for j in self._aliases.all(name)}
        return found.pop() if len(found) == 1 else None

    def _named(self, text: str | tuple[str, ...] | None, option: str) -> str | None:
        name = self._lookup(text)
        if text is not None and name is None:
            pieces = split_names(text, self)
            raise self._lacks(next((each for each in pieces if each not in self), str(text)), option)
        return name

    def _lacks(self, text: str, option: str) -> DataError:
        return DataError(
            f"{self._path} has no {redacted(text)!r} for {option}; it has {self._shapes(self._entries)}"
        )

    def _shapes(self, names: Any) -> str:
        entries = ((name, self._entries[name]) for name in names)
        shown = [f"{name} {f'(it {e.layout})' if e.kind == 'refused' else e.shape}" for name, e in entries]
        return listing(shown, show=str)


def _index_columns(table: Table) -> range:
    """The leading fields, of integers or text, that pandas' `to_records` makes of an unnamed index."""
    for j, (name, pick) in enumerate(table):
        labels = isinstance(pick, str) or (pick[1] == (name, 0) and pick[0].dtype[name].kind in "iu")
        if not labels or name not in ("index" if j == 0 else None, f"level_{j}"):
            return range(j)
    return range(0)


def _base(name: str) -> str:
    return posixpath.basename(name).lower()


def _sibling(name: str, base: str) -> str:
    return posixpath.join(posixpath.dirname(name), base)
