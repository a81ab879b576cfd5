"""Columns that Hive, Spark and pandas keep in the names of folders, as in year=2020/part-0.parquet."""

import math
import os
import re
from collections.abc import Container
from contextlib import suppress
from urllib.parse import unquote

from ...system.urls import unescaped
from ..raw.levels import DECIMAL

_BOOLEANS = {"true": 1.0, "false": 0.0}


def partition_values(path: str, own_columns: Container[str] = ()) -> dict[str, float | str]:
    """`partition_texts`, as numbers where they are. A null is NaN."""
    return {key: _number(text) for key, text in partition_texts(path, own_columns).items()}


def partition_texts(path: str, own_columns: Container[str] = ()) -> dict[str, str | None]:
    """The columns that a file's folders give it, but for those that it holds itself."""
    folder = os.path.dirname(os.path.normpath(unescaped(path)))
    keys = dict.fromkeys(unquote(part.partition("=")[0]) for part in folder.split(os.sep) if "=" in part)
    if not keys:
        return {}
    import pyarrow as pa
    from pyarrow import dataset

    values: dict[str, str | None] = {}
    with suppress(pa.ArrowInvalid, UnicodeError):  # a name that no partitioning writes
        hive = dataset.HivePartitioning(pa.schema([(key, pa.string()) for key in keys]))
        values = dataset.get_partition_keys(hive.parse(f"{folder}/"))
    return {key: values[key] for key in keys if key in values and key not in own_columns}


def is_exact_number(text: str | None) -> bool:
    """Whether this is a null, or a number that gives back its level should other folders show a category.

    1E5, Nan, true and 20 digits do not.
    """
    return text is None or (bool(re.match(DECIMAL, text)) and len(text) <= 15)


def _number(text: str | None) -> float | str:
    if text is None:
        return math.nan
    try:
        return float(text.replace("_", "?"))  # float() would read 2020_01 as 202001
    except ValueError:
        return _BOOLEANS.get(text.lower(), text)
