"""CSV, TSV, Parquet and Feather, through PyArrow."""

import os
from importlib.util import find_spec

from ...errors import DataError, extra
from ...system.resources import Resources
from ..raw.store import Store
from ..source import ReadOptions, Schema, Source

TABLES = ("csv", "parquet", "feather")


def require_arrow(path: str) -> None:
    """Call this before importing PyArrow."""
    if not find_spec("pyarrow"):
        raise DataError(f"{path}: tables and Zstandard need {extra('tables')}")
    # Arrow reads this at its import. Its own allocator keeps tens of megabytes for each thread.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def open_table(
    path: str,
    kind: str,
    options: ReadOptions,
    model: Schema | None,
    resources: Resources,
    need_target: bool,
    store: Store,
) -> Source:
    """A table of this kind, decoded. With a model's schema, the target may be absent.

    Plain numbers go to a spool, and all else to a raw table. The caller must `complete` that.
    """
    require_arrow(path)
    import pyarrow

    if kind == "parquet":
        from .parquet import read_parquet as read
    elif kind == "feather":
        from .feather import read_feather as read
    else:
        from .text.delimited import read_delimited as read
    source = read(path, options, model, resources, need_target, store)
    pyarrow.default_memory_pool().release_unused()  # else what decoding freed would stay resident
    source.convert_helps, source.is_table = not source.is_raw, True
    return source
