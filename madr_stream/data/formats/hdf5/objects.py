"""Opening HDF5 files, and the names, attributes and raw elements of the objects in them."""

from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from ....errors import DataError
from ....system.urls import shown
from ...chunk import Array

Handle = Callable[[], h5py.Dataset]  # opens the file again if need be


def open_file(path: str) -> h5py.File:
    """Open a file for reading, with a lock where the file system has them."""
    # HDF5 also insists on the choice of locking that this process already has the file open with.
    for locking in (None, False, True):
        try:
            # Tiles are read whole, so HDF5's cache of them would only take memory.
            file = h5py.File(path, "r", rdcc_nbytes=0, locking=locking)
            break
        except OSError as error:
            cause = str(error)
            if isinstance(error, BlockingIOError) or "already open for write" in cause:
                raise DataError(
                    f"{path} is locked by a program that is writing it; close it there, or if that program "
                    "has crashed, run `h5clear -s` on the file"
                ) from None
            if not locking and ("unable to lock" in cause or "file locking" in cause):
                continue
            if error.errno:
                raise
            if "truncated file" in cause:
                raise DataError(f"{path} is truncated; copy or write it again") from None
            raise DataError(f"{path} cannot be read as HDF5: {error}") from None
    # The cache of the index of tiles takes many times its nominal size.
    cache = file.id.get_mdc_config()
    cache.set_initial_size, cache.initial_size, cache.min_size, cache.max_size = True, *[1 << 16] * 3
    file.id.set_mdc_config(cache)
    return file


def own_name(item: h5py.HLObject) -> str:
    """An object's path in the file that holds it. After a soft link, h5py gives the link's path instead."""
    name, file = item.name, item.file
    return (name if name is None or file.get(name) == item else file[item.ref].name) or ""


def label(item: h5py.HLObject) -> str:
    """How errors refer to an object."""
    return f"{shown(item.file.filename)}: {own_name(item).lstrip('/')}"


def attribute(item: h5py.HLObject, name: str) -> Any:
    """An attribute, with text as `str`, or None."""
    value = item.attrs.get(name)
    if isinstance(value, h5py.Empty):
        return None
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def declared_fill(dataset: h5py.Dataset) -> Any:
    """The value that the writer chose for elements that were never written, or None if it chose none."""
    creation = dataset.id.get_create_plist()
    declared = creation.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    return dataset.fillvalue if declared and creation.get_fill_time() != h5py.h5d.FILL_TIME_NEVER else None


def element_type(dataset: h5py.Dataset) -> np.dtype[Any]:
    """The type of one element. An array type, which NumPy would unfold into axes, becomes a record."""
    dtype: np.dtype[Any] = dataset.dtype
    return np.dtype([("values", dtype)]) if dtype.subdtype else dtype


def read_selection(dataset: h5py.Dataset, selection: Any, out: Array, out_selection: Any = None) -> None:
    """Read selected elements into a C-contiguous array, or into as many selected elements of it."""
    kind = dataset.id.get_type()
    dtype = out.dtype[0] if dataset.dtype.subdtype else out.dtype
    # Bytes that need no conversion get none: HDF5 cannot convert the bit fields that hold PyTables' bools.
    memory_type = kind if is_standard(kind, dtype) else h5py.h5t.py_create(dtype)
    dataset.id.read(out_selection or h5py.h5s.create_simple(out.shape), selection, out, memory_type)


def is_standard(kind: Any, dtype: np.dtype[Any]) -> bool:
    """Whether the bytes in the file mean what they would in a NumPy array of this type."""
    if dtype.hasobject or kind.get_size() != dtype.itemsize:
        return False
    if dtype.names:
        return isinstance(kind, h5py.h5t.TypeCompoundID) and all(
            is_standard(kind.get_member_type(i), dtype[i]) for i in range(len(dtype.names))
        )
    if dtype.subdtype:
        return is_standard(kind.get_super(), dtype.base)
    bytewise = dtype.kind == "S" or (dtype.itemsize == 1 and isinstance(kind, h5py.h5t.TypeBitfieldID))
    return bytewise or bool(kind == h5py.h5t.py_create(dtype, logical=True))
