"""The one rule by which columns are matched by name, in every file and frame.

A name means the column of exactly that name. If there is none, it means the column whose name differs
only in letter case and surrounding spaces. A name that could mean several columns is an error.
"""

import os
import re
import shlex
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from functools import cached_property

from ...errors import DataError
from ...system.urls import redacted
from ..source import Schema, listing

_MADE_UP = re.compile(r"column\d+|.*\[\d+\]")  # for the columns of a table without a header, or of a matrix


class ColumnFinder:
    """Finds columns by name. `text in finder` says whether a name means any column.

    Parameters
    ----------
    place : str
        How errors refer to the table.
    names : sequence of str
        The table's column names, in order.
    """

    def __init__(self, place: str, names: Sequence[str]):
        self._place, self._names = place, names
        self._exact = _positions(names)

    @cached_property
    def _loose(self) -> dict[str, list[int]]:
        return _positions(map(_folded, self._names))

    def __contains__(self, text: object) -> bool:
        return isinstance(text, str) and bool(self.all(text))

    def all(self, text: str) -> list[int]:
        """Every column that this name could mean."""
        return self._exact.get(text) or self._loose.get(_folded(text), [])

    def one(self, text: str) -> int:
        """The column that this name means."""
        return self.several([text])[0]

    def optional(self, text: str | None) -> int | None:
        """The column that this name means, or None if there is none."""
        return self.one(text) if text is not None and text in self else None

    def several(self, texts: Sequence[str]) -> list[int]:
        """A different column for each name. One error lists all that are absent."""
        self.require(self.absent(texts))
        for text in texts:
            if (count := len(self.all(text))) > 1:
                raise DataError(f"{self._place} has {count} columns named {text!r}; give each its own name")
        return [self.all(text)[0] for text in texts]

    def dropped(self, values: Iterable[str], required: bool = True) -> set[int]:
        """Every column that the values of --drop could mean. Unless `required`, a name may mean none."""
        texts = split_names(values, self)
        self.require([text for text in texts if required and text not in self])
        return {j for text in texts for j in self.all(text)}

    def absent(self, texts: Sequence[str]) -> list[str]:
        """The names that are left without a column of their own. Exact names are served first."""
        taken: set[int] = set()
        absent = []
        for text in sorted(texts, key=lambda text: text not in self._exact):
            column = next((j for j in self.all(text) if j not in taken), None)
            if column is None:
                absent.append(text)
            else:
                taken.add(column)
        return absent

    def require(self, absent: Sequence[str]) -> None:
        """Raise the error for these absent columns, if there are any."""
        if absent:
            columns = f"column{'s' * (len(absent) > 1)} {listing(map(redacted, absent))}"
            raise DataError(f"{self._place} lacks the {columns}; it has {listing(self._names)}")


def split_names(values: str | Iterable[str] | None, known: Container[str]) -> tuple[str, ...]:
    """The names that an option lists, each once.

    Parameters
    ----------
    values : str, iterable of str or None
        The option's values. Each is a name, or names joined by commas.
    known : container of str
        The names that exist, such as a `ColumnFinder`. A value that is one of them is never split.
    """
    values = [values] if isinstance(values, str) else values or ()
    return tuple(dict.fromkeys(name for text in values for name in _pieces(text, known)))


def _pieces(text: str, known: Container[str]) -> list[str]:
    if text in known:
        return [text]
    # Unknown names will be printed, and a URL must be redacted before it is split at its commas.
    return (text if all(piece in known for piece in text.split(",")) else redacted(text)).split(",")


def column_order(name: str, found: Schema, expected: Schema) -> list[int] | None:
    """Where each expected column is among those found, or None if they are already in place.

    Further columns are left out. If either side has no names, columns go by position.
    """
    have, want = found.feature_names, expected.feature_names
    if have is None or want is None or have == want:
        if found.n_features != expected.n_features:
            raise DataError(
                f"{name} has {found.n_features} features, "
                f"but madr_stream is expecting {expected.n_features} features as input"
            )
        return None
    order = ColumnFinder(name, have).several(want)
    return None if order == list(range(len(have))) else order


def target_order(
    name: str, found: Sequence[str], expected: Sequence[str], listed: bool = False
) -> list[int] | None:
    """Where each expected target is among those found, or None if they go by position.

    They go by position if either side has no names. If the sides share no name, that is allowed only
    if the user has `listed` the targets, or if the names were generated.
    """
    if tuple(found) == tuple(expected) or not (found and expected):
        return None
    for have, want in ((found, expected), (_without_group(found), _without_group(expected))):
        finder = ColumnFinder(name, have)
        if any(text in finder for text in want):
            return finder.several(want)
    if listed or any(all(map(_MADE_UP.fullmatch, side)) for side in (found, expected)):
        return None
    raise DataError(
        f"{name} has the targets {listing(found)}, but the model has {listing(expected)}; rename them, or "
        "to match them by position, give them as an array or list them in --target"
    )


def require_same_targets(
    name: str, found: Schema, other: str, expected: Schema, listed: bool = False
) -> None:
    with suppress(DataError):
        order = target_order(name, found.targets, expected.targets, listed)
        if order is None or order == list(range(len(found.targets))):
            return
    raise DataError(
        f"{name} has the targets {listing(found.targets)}, but {other} has {listing(expected.targets)}; "
        "give the same ones, in the same order"
    )


def require_same_columns(name: str, names: Sequence[str], other: str, other_names: Sequence[str]) -> None:
    """Refuse two parts of one data set unless they have the same columns, in any order."""
    if names == other_names:
        return
    changed = ColumnFinder(name, names).absent(other_names) + ColumnFinder(other, other_names).absent(names)
    if changed:
        raise DataError(f"{name} and {other} differ in the columns {listing(sorted(changed))}")


def drop_option(names: Sequence[str]) -> str:
    """The option that leaves out these columns, as it is typed in a shell."""
    return name_option("drop", names)


def name_option(option: str, names: Sequence[str]) -> str:
    """An option that lists these names, as it is typed in a shell."""
    start = f"--{option}{'=' if any(name.startswith('-') for name in names) else ' '}"
    if len(names) > 1 and not any("," in name for name in names):
        return start + shlex.quote(",".join(names))
    return " ".join(start + "'" + name.replace("'", "'\\''") + "'" for name in names)


def cell_remedy(cell: str, name: str, may_change: bool) -> str:
    """The remedy for a cell that is unlike its column. In training, the column's kind `may_change` too."""
    remedy = f"correct it, or mark it as a gap with {name_option('missing-values', [cell])}"
    if "," in cell:  # which would make two codes of it
        remedy = "correct it, with no unit or thousands separator in a number, or empty the cell"
    return remedy + column_remedy(name) * may_change


def column_remedy(name: str) -> str:
    labels = name_option("categorical", [name])
    return f". If the column holds labels, pass {labels}; or leave it out with {drop_option([name])}"


def _without_group(paths: Sequence[str]) -> list[str]:
    """obs/a and obs/b are the columns a and b."""
    start = os.path.commonprefix(list(paths)).rfind("/") + 1
    return [path[start:] for path in paths]


def _folded(text: str) -> str:
    return text.strip().casefold()


def _positions(names: Iterable[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for j, text in enumerate(names):
        positions.setdefault(text, []).append(j)
    return positions
