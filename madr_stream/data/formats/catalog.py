"""Finding the features and the target among the named arrays of a file."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ...errors import DataError
from ...system.identity import WatchedFile
from ..columns.matching import ColumnFinder, split_names
from ..columns.roles import choose_roles, require_not_features, require_numbers
from ..columns.selection import chosen_columns
from ..source import ReadOptions, Schema, Source
from ..storage.matrix import CsrSource, DenseSource, MatrixSource, TableSource
from ..storage.stored import Stored
from .entries import Entries, Entry, Table

_FEATURES = ("x", "data", "features")
_TARGETS = ("y", "label", "labels", "target", "targets")
_WEIGHTS = "sample_weight"
USUAL_NAMES = ("X", *_FEATURES, *_TARGETS, _WEIGHTS)


class Catalog:
    """Chooses among a file's entries: by the options, else by a model's schema, else by the usual names.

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
        self._entries, self._need_target, self._files = Entries(path, entries), need_target, files
        if options.target:
            joined = self._entries.join_targets(options.target)
            self._options = replace(options, target=joined or options.target)
        elif model and model.target:
            self._entries.join_targets(model.target)

    def source(self, y: Stored | None = None, w: Stored | None = None) -> Source:
        """The features, with the target and the weights if they are there, or else with `y` and `w`."""
        name, columns = self._find_features()
        entry = self._entries.usable(name)
        if entry.kind == "table":
            if y or w:
                raise DataError(f"{self._path}: {name} is a table, so name its target and weights")
            return self._table_source(name, entry, columns)
        target, weights, no_target = self._find_vectors(name, entry.shape[0])
        target, weights = None if y else target, None if w else weights
        if target is None and y is None and self._need_target:
            raise DataError(f"{self._path}: {no_target}")
        labels: tuple[str, ...] = ()
        if target is not None:
            converted = tuple(entry.origin.get("targets", ())) if target == "y" else ()
            y, labels = self._entries.targets(target, entry.shape, self._model, converted)
        w = w if weights is None else self._entries.vector(weights, entry.shape)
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
        if len(parts) == 1 and (name := self._entries.find(parts[0])) is not None:
            return name, None
        pieces = split_names(parts, self._entries)
        if not parts and self._model and (remembered := self._model.features) is not None:
            if remembered in self._entries.by_path:
                return remembered, None
            pieces = split_names(remembered, self._entries) if "," in remembered else ()
        names = [name for name in map(self._entries.find, pieces) if name is not None]
        if names and len(names) == len(pieces):
            return self._join(names), None
        if parts and names and self._entries[names[0]].kind == "table":  # a table, then columns of it
            return names[0], tuple(piece for piece in pieces if self._entries.find(piece) != names[0])
        name = self._guess_features(parts)
        if parts and self._entries[name].kind != "table" and not self._entries[name].names():
            raise self._entries.lacks(parts[0], "--features")
        return name, parts or None

    def _guess_features(self, asked: tuple[str, ...]) -> str:
        taken = set(map(self._entries.find, (self._options.target, self._options.weights)))
        taken.update(part for entry in self._entries.by_path.values() for part in entry.parts)
        entries = {name: entry for name, entry in self._entries.by_path.items() if name not in taken}
        named = [name for name, entry in entries.items() if _base(name) in _FEATURES and entry.guessable]
        matrices = [
            name
            for name, entry in entries.items()
            if entry.guessable and entry.kind != "refused" and entry.length is None
        ]
        top = [name for name in named if "/" not in name]
        for found in (top, named, matrices, list(entries)):
            if len(found) == 1 and entries[found[0]].guessable:
                return found[0]
        if asked:
            raise self._entries.lacks(asked[0], "--features")
        if not matrices:
            raise DataError(
                f"{self._path} holds no matrix of numbers; it has {self._entries.listed(entries)}. "
                "To use vectors as columns, list them: --features A,B --target C"
            )
        candidates = self._entries.listed(matrices)
        raise DataError(f"{self._path}: the features could be any of {candidates}; choose with --features")

    def _find_vectors(self, features: str, n_rows: int) -> tuple[str | None, str | None, str]:
        """The names of the target and the weights, and the reason if there is no target."""
        if self._model and not self._need_target:
            return None, None, ""
        target, no_target = self._find_target(features, n_rows)
        weights = self._chosen("weights", features)
        if weights is None and _sibling(features, _WEIGHTS) in self._entries.by_path:
            weights = _sibling(features, _WEIGHTS)
        parts = (target and self._entries[target].parts) or [target]
        require_not_features(self._path, [name for name in features.split(",") if name in (*parts, weights)])
        return target, weights, no_target

    def _find_target(self, features: str, n_rows: int) -> tuple[str | None, str]:
        """The target's name, or else why there is none."""
        if name := self._chosen("target", features):
            return name, ""
        taken = (*features.split(","), self._entries.find(self._options.weights))
        others = [name for name in self._entries.by_path if name not in taken and _base(name) != _WEIGHTS]
        named = self._paired(features, others)
        fitting = [name for name in others if self._entries[name].length == n_rows]
        guessable = [name for name in fitting if self._entries[name].guessable]
        found = [name for name in named if self._entries[name].kind != "refused"] or named or guessable
        if len(found) == 1 and self._entries[found[0]].kind == "refused":
            return None, f"{found[0]} {self._entries[found[0]].layout}; choose another target with --target"
        if len(found) == 1:
            return found[0], ""
        if found or fitting:
            candidates = self._entries.listed(found or fitting)
            return None, f"the target could be any of {candidates}; choose with --target"
        hint = f" (the file has {self._entries.listed(others)})" if others else ""
        return None, (
            f"there is no target, since no vector of numbers has {n_rows} elements{hint}; "
            "give one with --target, which may also be a .npy file"
        )

    def _paired(self, features: str, names: list[str]) -> list[str]:
        """The usual names of a target, beside these features. "X_train" goes with "y_train"."""
        stem = "|".join(_FEATURES)
        pattern = rf"^({stem})(?=[^a-z]|train|test|val|$)|(?<=[^a-z])({stem})$"
        beside = [name for name in names if name != features and _sibling(name, "") == _sibling(features, "")]
        paired = {re.sub(pattern, word, _base(features)) for word in _TARGETS}
        usual = [name for name in beside if _base(name) in _TARGETS]
        return [name for name in beside if _base(name) in paired] or usual

    def _chosen(self, role: str, features: str) -> str | None:
        """The "target" or the "weights" that the options name, or else that the model remembers."""
        given = self._entries.find_given(getattr(self._options, role), f"--{role}")
        return given or self._remembered(role, features)

    def _remembered(self, role: str, features: str) -> str | None:
        """The model's name for this vector, unless other features than the model's were chosen here."""
        model = self._model
        if model is None or (model.features != features and model.features in self._entries.by_path):
            return None
        return self._entries.find(getattr(model, role))

    def _join(self, names: list[str]) -> str:
        """Add a table whose columns are these vectors, and the target and weights if they can be found."""
        entries, joined = self._entries, ",".join(names)
        shape = (entries.usable(names[0]).length or 0,)
        target, weights, no_target = self._find_vectors(joined, shape[0])
        if target is None and self._need_target:
            raise DataError(f"{self._path}: {no_target}")
        targets = dict(entries.target_columns(target, shape, self._model) if target else ())
        self._options = replace(self._options, features=tuple(names), target=tuple(targets), weights=weights)
        columns = {name: (entries.vector(name, shape), 0) for name in (*names, weights) if name is not None}
        entries.add_table(joined, names, shape, lambda: list((columns | targets).items()))
        return joined

    def _table_source(self, name: str, entry: Entry, asked: tuple[str, ...] | None) -> MatrixSource:
        table: Table = entry.open()
        place, names = f"{self._path}: {name}" if name else self._path, [column for column, _ in table]
        options = self._options if entry.parts else replace(self._options, features=asked)
        if not entry.parts and (self._need_target or not self._model):
            for role, key in self._vectors_beside(name, ColumnFinder(place, tuple(names))).items():
                if role == "target":
                    table += (more := self._entries.target_columns(key, entry.shape, self._model))
                    options = replace(options, target=tuple(label for label, _ in more))
                else:
                    table.append((key, (self._entries.vector(key, entry.shape), 0)))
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
        guessable = [name for name, entry in self._entries.by_path.items() if entry.guessable]
        usual = {
            "target": self._paired(table, guessable),
            "weights": [name for name in self._entries.by_path if name == _sibling(table, _WEIGHTS)],
        }
        found = {}
        for role, names in usual.items():
            text = getattr(self._options, role) or getattr(self._model, role, None)
            if text and not columns.absent(split_names(text, columns)):
                continue
            if not text and any(name in columns for name in names):
                continue
            if getattr(self._options, role):
                names = list(filter(None, [self._entries.find(text)]))
            elif remembered := self._remembered(role, table):
                names = [remembered]
            if len(names) > 1:
                raise DataError(f"{self._path}: choose one of {self._entries.listed(names)} with --{role}")
            if names and names[0] != table:
                found[role] = names[0]
        return found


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
