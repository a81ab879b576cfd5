"""What the readers of Arrow's typed columns share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa

from ...errors import DataError
from ..columns.partitions import partition_texts, partition_values
from ..columns.roles import Roles, choose_roles, index_columns, with_labels
from ..raw.arrow_types import is_number, plain_type
from ..source import ReadOptions, Schema
from .stream import unchanged


@contextmanager
def arrow_errors(path: str, format: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise
        raise DataError(f"{path} is cut off, damaged or not {format} ({str(error).strip()})") from None


@contextmanager
def arrow_file(path: str, format: str) -> Iterator[tuple[BinaryIO, Any]]:
    """The file, opened both by Python and by Arrow. It must not change during the block."""
    # Python's open gives its errors for a missing file, and a descriptor, which Arrow 17's OSFile lacks.
    with (
        arrow_errors(path, format),
        open(path, "rb") as held,
        unchanged(path, held.fileno()),
        pa.OSFile(os.fsencode(path)) as file,
    ):
        yield held, file


def arrow_roles(
    path: str, fields: Any, options: ReadOptions, model: Schema | None, need_target: bool
) -> tuple[list[str], Roles, list[str | None]]:
    """The names and roles of a file's columns and then of its folders', and the values of the latter."""
    partitions = partition_values(path, fields.names)
    names = [*fields.names, *partitions]
    row_labels = index_columns(names, fields.pandas_metadata)
    text = {j for j, kind in enumerate(fields.types) if not is_number(plain_type(kind))}
    text |= {j for j, name in enumerate(names) if isinstance(partitions.get(name), str)}
    roles = choose_roles(path, names, options, model, row_labels, text, n_partitions=len(partitions))
    if not model:
        roles = roles._replace(schema=with_labels(path, roles.schema, options))
    elif not need_target:
        roles = roles._replace(targets=[], weights=None)
    return names, roles, list(partition_texts(path, fields.names).values())
