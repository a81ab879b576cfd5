"""The members of a zip file, as .npz files and zipped Zarr stores hold them."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from ...errors import DataError
from ...system.calls import read_at

_LOCAL_HEADER = struct.Struct(
    "<26x2H"
)  # it ends with the lengths of the name and the extra field, which follow


@contextmanager
def zip_errors(name: str, kind: str = "zip") -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, struct.error, NotImplementedError) as error:
        raise DataError(f"{name} is truncated, damaged or not a {kind} file: {error}") from None


def data_offset(descriptor: int, member: zipfile.ZipInfo) -> int:
    """Where a member's bytes begin in the open archive."""
    if member.header_offset < 0 or member.flag_bits & 1:
        raise zipfile.BadZipFile(f"{member.filename} is misplaced or encrypted")
    header = read_at(descriptor, _LOCAL_HEADER.size, member.header_offset)
    return member.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(header))
