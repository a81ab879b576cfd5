"""The heaps in which an HDF5 file keeps its strings. HDF5 loops for ever on an object that has no length."""

import re
import struct
from typing import BinaryIO

_SEARCHED = 1 << 20  # bytes; a model's strings come before its arrays
_HEADER = struct.Struct("<H6xQ")  # of a heap, and of an object in it: a number, and a size


def heaps_are_sound(file: BinaryIO) -> bool:
    """Whether each heap near the file's start is a chain of objects that ends within it."""

    def header(place: int) -> tuple[int, int]:
        file.seek(place)
        return _HEADER.unpack(file.read(_HEADER.size))

    length = file.seek(0, 2)
    file.seek(0)
    for found in re.finditer(b"GCOL\x01.{11}", file.read(_SEARCHED), re.DOTALL):
        place, end = found.end(), found.start() + header(found.start())[1]
        while place + _HEADER.size <= end <= length:
            number, size = header(place)
            step = _HEADER.size + -(-size // 8) * 8 if number else size  # object 0 is the free space
            if step < _HEADER.size:
                return False
            place += step
        if not place <= end <= length:
            return False
    return True
