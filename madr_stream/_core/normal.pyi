from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from .rows import Rows

def load(
    table: NDArray[Any], vectors: NDArray[Any], multiplier: NDArray[Any], mean: NDArray[Any]
) -> tuple[float, float]: ...
def add_products(
    rows: Rows, table: NDArray[Any], first_intercept: float, second_intercept: float
) -> None: ...
def unload(
    tables: Sequence[NDArray[Any]], multiplier: NDArray[Any], out: NDArray[Any], first: int, stop: int
) -> None: ...
