"""Models on disk: one HDF5 file with a checksum, and no pickle. docs/model-file.md describes it.

HDF5 can crash or hang on a damaged file, so the checksum is in the user block and is verified first.
HDF5 is given a Python file object, never a path, and so takes no file lock.
"""

import hashlib
import io
import json
import os
from collections.abc import Iterable
from typing import BinaryIO

import h5py

from ..errors import DataError
from ..system.output import Path, open_output
from ..system.urls import fetched, located
from .arrays import from_arrays, to_arrays
from .heaps import heaps_are_sound
from .model import Model

FORMAT, VERSION = "madr-stream model", 5
_HEADER_SIZE = 512  # the smallest user block that HDF5 allows
_HEADER_START = b"madr-stream model\nsha256 "
_TRAILER = b"\nend of madr-stream model\n"  # marks a model whose header is damaged
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# What h5py raises on a damaged file, and `from_arrays` on wrong values.
_DAMAGE = (ArithmeticError, AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError)


def to_bytes(model: Model) -> bytes:
    """The contents of the model's file. A model that could not be read back raises DataError."""
    description, arrays = to_arrays(model)
    try:
        from_arrays(description, arrays)
    except ValueError as error:
        raise DataError(f"the model cannot be saved: {error}; rescale extreme values or weights") from None
    image = io.BytesIO()  # HDF5 cannot recover from a full disk, so it never meets the disk
    with h5py.File(image, "w", userblock_size=_HEADER_SIZE) as file:
        file.attrs.update(format=FORMAT, version=VERSION)
        file["description"] = json.dumps(description, default=lambda array: array.tolist())
        file.update(sorted(arrays.items()))  # equal models get equal bytes
    image.seek(0, os.SEEK_END)
    image.write(_TRAILER)
    header = _header_for(image)
    image.seek(0)
    image.write(header)
    return image.getvalue()


def from_bytes(data: bytes) -> Model:
    """The inverse of `to_bytes`. It reads and refuses what `read_model` does."""
    return _read(io.BytesIO(data), "the stored model")


def save_model(model: Model, path: Path, inputs: Iterable[Path] = ()) -> None:
    """Write a model's file, whole or not at all.

    Parameters
    ----------
    model : Model
    path : path-like
    inputs : iterable of path-like
        Files that `path` may not replace.
    """
    with open_output(path, inputs) as file:
        file.write(to_bytes(model))


def read_model(path: Path) -> Model:
    """Read a model's file, of this format or an earlier one.

    Raises
    ------
    DataError
        If the file is not a model, is damaged, or has a newer format.
    """
    (path,) = fetched([located(path)])
    with open(path, "rb") as file:
        return _read(file if file.seekable() else io.BytesIO(file.read()), str(path))


def is_model_file(path: Path) -> bool:
    """Whether this file was written as a model, even if it is now damaged."""
    try:
        with open(path, "rb") as file:
            return _has_checksum(file) or _is_format_1(file)
    except OSError:
        return False


def _read(file: BinaryIO, name: str) -> Model:
    has_checksum = _has_checksum(file)
    if not (has_checksum or _is_format_1(file)):
        raise DataError(f"{name} is not a madr-stream model, or is damaged")
    if has_checksum and _bytes_at(file, 0, _HEADER_SIZE) != _header_for(file):
        raise damaged(name, "its checksum does not match")
    try:
        with h5py.File(file, "r") as root:
            if (version := int(root.attrs["version"])) <= VERSION:
                if not has_checksum and version != 1:
                    raise ValueError("its checksum is missing")
                paths: list[str] = []
                root.visit(paths.append)
                arrays = {path: root[path][()] for path in paths if isinstance(root[path], h5py.Dataset)}
                return from_arrays(json.loads(arrays.pop("description")), arrays)
    except _DAMAGE as error:
        raise damaged(name, f"cannot find {error}" if isinstance(error, KeyError) else error) from None
    raise DataError(f"{name} has model format {version}, from a newer madr-stream; upgrade to read it")


def damaged(name: Path, cause: object) -> DataError:
    return DataError(f"{name} is damaged: {cause}; copy it again from its source, or train again")


def _header_for(file: BinaryIO) -> bytes:
    """The header that belongs before the rest of this file."""
    digest = hashlib.sha256()
    file.seek(_HEADER_SIZE)
    while block := file.read(2**18):
        digest.update(block)
    return (_HEADER_START + digest.hexdigest().encode() + b"\n").ljust(_HEADER_SIZE, b"\0")


def _has_checksum(file: BinaryIO) -> bool:
    last = max(file.seek(0, os.SEEK_END) - len(_TRAILER), 0)
    return (
        _bytes_at(file, 0, len(_HEADER_START)) == _HEADER_START
        or _bytes_at(file, last, len(_TRAILER)) == _TRAILER
    )


def _is_format_1(file: BinaryIO) -> bool:
    """Format 1 has no user block, so no damage to a later format's header makes it pass for this."""
    if _bytes_at(file, 0, len(_HDF5_SIGNATURE)) != _HDF5_SIGNATURE or not heaps_are_sound(file):
        return False
    try:
        with h5py.File(file, "r") as root:
            return str(root.attrs.get("format")) == FORMAT
    except _DAMAGE:
        return False


def _bytes_at(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)
