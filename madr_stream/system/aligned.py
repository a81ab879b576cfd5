"""Arrays that begin where a cache line does."""

import math

import numpy as np
from numpy.typing import NDArray

LINE = 8  # float64 numbers in a cache line


def aligned_empty(shape: tuple[int, ...]) -> NDArray[np.float64]:
    size = math.prod(shape)
    room = np.empty(size + LINE)
    return room[-room.ctypes.data // room.itemsize % LINE :][:size].reshape(shape)


def aligned_zeros(shape: tuple[int, ...]) -> NDArray[np.float64]:
    """They are written: an untouched page that is read and then changed interrupts every other thread."""
    zeros = aligned_empty(shape)
    zeros.fill(0)
    return zeros
