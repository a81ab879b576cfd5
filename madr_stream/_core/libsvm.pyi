from enum import IntEnum
from typing import Any, final

from numpy.typing import NDArray

PADDING: int

class Fault(IntEnum):
    NONE = 0
    MALFORMED = 1
    NOT_FINITE = 2
    NEGATIVE_WEIGHT = 3
    INDEX_RANGE = 4
    REPEATED_INDEX = 5

@final
class Parser:
    capacity: int
    n_rows: int
    n_values: int
    n_lines: int
    smallest: int
    largest: int
    n_weighted: int
    n_doubtful: int
    doubtful_line: int
    fault_offset: int
    repeated_index: int
    values: NDArray[Any]
    indices: NDArray[Any]
    indptr: NDArray[Any]
    y: NDArray[Any]
    weights: NDArray[Any]
    def __init__(self, capacity: int, lowest: int, highest: int, finite: bool) -> None: ...
    def parse(self, text: bytes | bytearray, length: int, base: int) -> Fault: ...
