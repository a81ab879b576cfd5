"""What every reader of a table shares: from a file's or a frame's columns to a `RawTable`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import DataError
from ...system.resources import MB
from ..columns.matching import ColumnFinder, drop_option, split_names
from ..columns.roles import Roles, require_numbers
from ..encoding.cells import cells_of
from ..encoding.coding import coded_column
from ..encoding.encoder import NUMBER, Column
from ..source import ReadOptions, listing
from .arrow import BadCell, piece_of, side_piece, side_type
from .arrow_types import is_number, is_readable, is_text, plain_type
from .pieces import LABELS, TEXT, Piece, PieceMatrix
from .store import Store
from .table import RawTable

MOST_ROWS = 1 << 17  # of a piece

Pieces = tuple[list[Piece], list[Piece]]  # of a column as it is used, and as it is kept


class TableBuilder:
    """Collects the pieces of columns, numbered as in `names`. Any thread may make them; add them in order."""

    def __init__(self, name: str, names: Sequence[str], roles: Roles, options: ReadOptions, store: Store):
        self.table = RawTable(name, roles.schema, store)
        self._names, self._roles = names, roles
        finder = ColumnFinder(name, names)
        self.kept = finder.several(split_names(options.keep, finder))
        self.used = set(roles.used)
        self.labels = {roles.features[k] for k in roles.schema.categorical}
        self.missing_values = (*roles.schema.missing_values, *options.missing_values)
        self.table.missing_values = self.missing_values
        self._pieces: dict[int, Pieces] = {j: ([], []) for j in (*roles.used, *self.kept)}
        self._types: dict[int, Any] = {}
        self.extensions: dict[int, dict[bytes, bytes]] = {}  # the field metadata of kept columns

    @property
    def wanted(self) -> list[int]:
        return list(self._pieces)

    def require_readable(self, types: Mapping[int, Any]) -> None:
        """Refuse, in one error, every column whose Arrow type cannot serve in its role."""
        roles, name = self._roles, self.table.name
        coded = (j for j, kind in types.items() if pa.types.is_dictionary(kind) and is_text(kind.value_type))
        self.labels.update(j for j in coded if j in roles.features)
        vectors = {j: types[j] for j in roles.used[len(roles.features) :] if j in types}
        require_numbers(
            name, self._names, roles, {j: t for j, t in vectors.items() if not is_number(plain_type(t))}
        )
        if bad := [j for j in roles.features if j in types and not is_readable(types[j])]:
            labels, kinds = [self._names[j] for j in bad], dict.fromkeys(str(types[j]) for j in bad)
            raise DataError(
                f"{name}: no features can be made of {listing(kinds, 3, str)}, in the "
                f"column{'s' * (len(bad) > 1)} {listing(labels)}; leave that out with {drop_option(labels)}"
            )

    def used_piece(self, j: int, array: Any, start: int = 0, form: str | None = None) -> Piece:
        """A piece of column j. `start` is its first row, for errors, and `form` is as for `piece_of`."""
        try:
            return piece_of(
                self.table.store, array, self.missing_values, LABELS if j in self.labels else form
            )
        except BadCell as bad:
            row, cause = bad.args
            raise DataError(
                f"{self.table.locate(start + row)}, column {self._names[j]!r}: the cell {cause}"
            ) from None

    def kept_piece(self, j: int, array: Any) -> Piece:
        self._types[j] = side_type(array.type)
        return side_piece(self.table.store, array)

    def pieces(self, j: int, array: Any, start: int = 0, form: str | None = None) -> Pieces:
        used = [self.used_piece(j, array, start, form)] if j in self.used else []
        return used, [self.kept_piece(j, array)] if j in self.kept else []

    def add(self, j: int, pieces: Pieces) -> None:
        for own, more in zip(self._pieces[j], pieces, strict=True):
            own += more

    def add_constant(self, j: int, text: str | None, n_rows: int) -> None:
        """Add a column that has one value, from a folder's name."""
        if j not in self._pieces:
            return
        made: dict[int, Pieces] = {}
        for start in range(0, n_rows, MOST_ROWS):
            if (count := min(MOST_ROWS, n_rows - start)) not in made:
                array = pa.DictionaryArray.from_arrays(
                    np.zeros(count, np.int32), pa.array([text], pa.string())
                )
                made[count] = self.pieces(j, array, form=TEXT)
            self.add(j, made[count])

    def defer(
        self, jobs: Sequence[Callable[[], Sequence[tuple[int, Pieces]]]], done: Callable[[], Any]
    ) -> RawTable:
        """The table. It is whole once `complete` has added these jobs' pieces and called `done`."""
        results: list[Sequence[tuple[int, Pieces]]] = [()] * len(jobs)

        def run(number: int) -> None:
            results[number] = jobs[number]()

        def collect() -> None:
            for j, pieces in (pair for result in results for pair in result):
                self.add(j, pieces)
            done()

        self.table.pending, self.table.on_done = [partial(run, k) for k in range(len(jobs))], collect
        return self.table

    def finish(self) -> RawTable:
        table, roles = self.table, self._roles
        table.columns = [self._pieces[j][0] for j in roles.features]
        table.n_rows = sum(piece.n_rows for piece in table.columns[0])
        for role, columns in (("target", roles.targets), ("weights", [roles.weights])):
            if table.n_rows and (numbers := [self._numbers(j) for j in columns if j is not None]):
                table.attach(role, PieceMatrix(numbers))
        if self.kept and table.n_rows:
            table.sides = [self._pieces[j][1] for j in self.kept]
            table.side_schema = pa.schema(
                [
                    pa.field(self._names[j], self._types[j], metadata=self.extensions.get(j) or None)
                    for j in self.kept
                ]
            )
        return table

    def _numbers(self, j: int) -> list[Piece]:
        spec = Column(self._names[j], NUMBER, (0.0,))
        return coded_column(list(cells_of(self.table, self._pieces[j][0])), spec, MB)[0]
