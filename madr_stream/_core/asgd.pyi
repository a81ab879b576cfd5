from ..data.chunk import Array
from .rows import Window

class Iterate:
    coef: Array
    coef_sum: Array
    level: float
    level_sum: float
    def __init__(
        self,
        level: float,
        level_inverse: float,
        coef: Array | None = None,
        penalty: float = 0,
        multiplier: Array | None = None,
        whitener: Array | None = None,
        origin: Array | None = None,
        mean: Array | None = None,
        inverse: Array | None = None,
    ) -> None: ...

def descend(
    window: Window,
    runs: Array,
    n_batches: int,
    function: Iterate,
    width: Iterate,
    loss: dict[str, float],
    spread: float,
    rate: float,
    hinge_curvature: float,
    mean_curvature: float,
    y_mean: float,
    width_cost: float,
) -> None: ...
