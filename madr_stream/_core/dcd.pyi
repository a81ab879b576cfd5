from collections.abc import Sequence
from typing import Any

import numpy as np

from ..data.chunk import Array
from .rows import Rows, Window

RECORD: np.dtype[np.void]
UNMEASURED: float
BUNDLE_SIZE: int

class Function:
    coef: Array
    inverse: Array | None
    mean: Array | None
    records: Array
    mean_value: float
    def __init__(
        self,
        mean_value: float,
        mean_step: float,
        coef: Array | None = None,
        inverse: Array | None = None,
        mean: Array | None = None,
    ) -> None: ...
    def attach(self, records: Array) -> None: ...
    def measure(self, rows: Rows, records: Array) -> None: ...

class Descent:
    def __init__(
        self, function: Function, width: Function, curvature: float, above: float, below: float, shrink: float
    ) -> None: ...

def move_centres(coef: Array, centres: Array, lag: Array, momentum: float) -> None: ...
def list_rows(window: Window, weighed: Descent | None = None) -> Array: ...
def sweep(
    descents: Sequence[Descent],
    window: Window,
    width_window: Window,
    order: Array,
    table: Array | None = None,
    *,
    seed: int,
    n_sweeps: int,
    most_visits: int,
    shrink_factor: float,
) -> list[dict[str, Any]]: ...
