from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

OPERATIONS: dict[str, int]
SLOT: np.dtype[Any]
N_BINS: int

class Slots:
    n_columns: int
    n_features: int
    n_slots: int
    def __init__(
        self,
        slots: NDArray[Any],
        features: NDArray[Any],
        values: NDArray[Any],
        n_columns: int,
        n_features: int,
    ) -> None: ...
    def dense(self, parts: Sequence[NDArray[Any]], out: NDArray[Any]) -> None: ...
    def sparse(
        self, parts: Sequence[NDArray[Any]], out: NDArray[Any], indices: NDArray[Any], indptr: NDArray[Any]
    ) -> int: ...

def code_cells(row: Mapping[Any, Any], cells: list[Any], out: NDArray[Any]) -> None: ...
def tally(values: NDArray[Any], sums: NDArray[Any]) -> None: ...
def narrowest(values: NDArray[Any]) -> type[np.generic]: ...
def count_codes(codes: NDArray[Any], counted: NDArray[Any] | None, counts: NDArray[Any]) -> None: ...
