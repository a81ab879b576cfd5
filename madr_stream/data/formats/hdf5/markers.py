"""The values that netCDF and R store for a missing one, without an attribute that says so."""

from typing import Any

import h5py
import numpy as np

from .objects import attribute, declared_fill

# NC_FILL_* in netcdf.h. Bytes have no default that counts as missing.
_NETCDF_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


def implied_markers(dataset: h5py.Dataset, dtype: np.dtype[Any]) -> tuple[list[Any], list[Any]]:
    """The markers of a gap that apply unless there is a `_FillValue`, and those that always do."""
    names = set(dataset.attrs)
    has_na = dtype.kind == "i" and _has_r_na(dataset, dtype, names)
    return _default_fill(dataset, dtype, names), [np.iinfo(dtype).min] if has_na else []


def _default_fill(dataset: h5py.Dataset, dtype: np.dtype[Any], names: set[str]) -> list[Any]:
    """What netCDF stores for a missing value if a variable has no `_FillValue`."""
    if (fill := _NETCDF_FILLS.get(dtype.str[1:])) is None:
        return []
    file = dataset.file
    netcdf = (
        any(name.startswith("_Netcdf4") for name in names)
        or "_NCProperties" in file.attrs
        or file.filename.lower().endswith((".nc", ".nc4"))
        # Old versions leave no mark of their own.
        or ((dtype.kind == "f" or "DIMENSION_LIST" in names) and np.all(declared_fill(dataset) == fill))
    )
    return [fill] if netcdf else []


def _has_r_na(dataset: h5py.Dataset, dtype: np.dtype[Any], names: set[str]) -> bool:
    """Whether the lowest integer is NA, as it is in R's integers and in the bytes that hold its logicals."""
    logical = "storage.mode" in names and "logical" in str(attribute(dataset, "storage.mode"))
    return logical or ("rhdf5-NA.OK" in names and dtype.itemsize >= 4)
