"""The columns of a data frame that pandas wrote with `to_hdf`. Nothing is ever unpickled."""

import pickletools
from typing import Any

import h5py

from ....errors import DataError
from ...storage.stored import Pick
from ..entries import Table
from .arrays import Reader
from .objects import attribute, label
from .storage import require_filters

_LABELS = (
    "UNICODE",
    "BINUNICODE",
    "SHORT_BINUNICODE",
    "STRING",
    "BINSTRING",
    "SHORT_BINSTRING",
    "INT",
    "LONG",
)
_STRUCTURE = ("MARK", "LIST", "TUPLE", "APPEND", "STOP", "PROTO")


def frame_columns(group: h5py.Group, reader: Reader) -> Table:
    order, columns = _table_format(group, reader) if "table" in group else _fixed_format(group, reader)
    if len(set(order)) < len(order) or not set(order) <= set(columns):
        raise DataError(f"{label(group)}: the columns must have plain names that differ")
    return [(name, columns[name]) for name in order]


def _fixed_format(group: h5py.Group, reader: Reader) -> tuple[list[str], dict[str, Pick | str]]:
    def names(key: str) -> list[str]:
        if key not in group or group[key].dtype.kind not in "Siuf":
            raise DataError(f"{label(group)}: the column names must be all text or all numbers, in one level")
        require_filters(group[key])
        encoding = attribute(group, "encoding") or "UTF-8"
        return [
            name.decode(encoding) if isinstance(name, bytes) else str(name)
            for name in group[key][()].tolist()
        ]

    columns: dict[str, Pick | str] = {}
    for number in range(group.attrs["nblocks"]):
        block = group[f"block{number}_values"]
        if "shape" in block.attrs:  # pandas' stand-in for an empty array
            raise DataError(f"{label(group)} has no rows")
        other = "text" if block.dtype.kind not in "fiub" else attribute(block, "value_type")
        values = None if other else reader.numbers(block)
        for j, name in enumerate(names(f"block{number}_items")):
            columns[name] = other if values is None else (values, j)
    return names("axis0"), columns


def _table_format(group: h5py.Group, reader: Reader) -> tuple[list[str], dict[str, Pick | str]]:
    table = group["table"]
    records = reader.array(table)
    columns: dict[str, Pick | str] = {}
    for field in _labels(group, "values_cols"):
        kind = attribute(table, f"{field}_dtype") or ""
        other = None if records.dtype[field].base.kind in "fiub" else "text"
        if attribute(table, f"{field}_meta") == "category":
            other = "categories"
        elif kind.startswith(("datetime", "timedelta", "date", "period")):
            other = kind
        for j, name in enumerate(_labels(table, f"{field}_kind")):
            columns[name] = other or (records, (field, j))
    # The levels of a MultiIndex are stored as columns, but are row labels.
    levels = _labels(group, "levels") if isinstance(group.attrs.get("levels"), bytes) else []
    return [name for name in _labels(group, "non_index_axes")[1:] if name not in levels], columns


def _labels(item: Any, name: str) -> list[str]:
    """The strings and integers in a pickled list, from its opcodes."""
    labels: list[str] = []
    try:
        for opcode, argument, _ in pickletools.genops(bytes(item.attrs[name])):
            if opcode.name in _LABELS:
                labels.append(str(argument))
            elif opcode.name not in (*_STRUCTURE, "PUT"):
                raise ValueError(opcode.name)
    except ValueError:
        raise DataError(
            f"{label(item)}: the column names must be plain text or integers, and differ"
        ) from None
    return labels
