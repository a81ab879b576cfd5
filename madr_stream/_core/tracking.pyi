from typing import Any

import numpy as np

from ..data.chunk import Array
from .rows import Rows

COLUMN: np.dtype[Any]

def new_columns(count: int) -> Array: ...
def stiffness(curvature: float, cap: float, noise: float) -> float: ...
def track(rows: Rows, state: dict[str, float], columns: Array, coef: Array) -> dict[str, float]: ...
def track_whitened(
    rows: Rows, state: dict[str, float], curvatures: Array, coef: Array
) -> dict[str, float]: ...
