import numpy as np

from ..data.chunk import Array
from .rows import Rows

HEAD: np.dtype[np.void]
TOTALS: np.dtype[np.void]
EDGE: np.dtype[np.void]

def evaluate(
    rows: Rows,
    heads_array: Array,
    coefs_array: Array,
    selections: Array,
    totals_array: Array,
    slopes_array: Array | None,
    soft_slopes: Array,
) -> Array: ...
def best_shift(all_margins: Array, all_caps: Array, slope: float, curvature: float = 0) -> float: ...
