from collections.abc import Sequence

from ..data.chunk import Array

KINDS: dict[str, int]

def locate(kind: int, size: int, knots: Array, x: Array, places: Array, numbers: Array) -> None: ...

class Expander:
    n_variables: int
    n_features: int
    width: int
    def __init__(
        self,
        n_variables: int,
        lines: Sequence[tuple[float, ...]],
        bases: Sequence[tuple[int, int, int, int]],
        knots: Array,
        pairs: Sequence[Sequence[int]],
        scales: Sequence[float],
    ) -> None: ...
    def expand(self, x: Array, values: Array, indices: Array) -> None: ...
    def times(self, x: Array, coefs: Array) -> Array: ...
