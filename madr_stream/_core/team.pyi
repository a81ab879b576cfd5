from typing import Any

from ..data.chunk import Array
from .dcd import Descent
from .rows import Window

class Team:
    def __init__(
        self,
        descent: Descent,
        window: Window,
        order: Array,
        copies: Array,
        hot: Array,
        tier_ends: Array,
        *,
        seed: int,
        n_sweeps: int,
        most_visits: int,
        shrink_factor: float,
    ) -> None: ...
    def work(self, own: int) -> None: ...
    def result(self) -> tuple[dict[str, Any], float]: ...
