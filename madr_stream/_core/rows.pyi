from collections.abc import Sequence

from ..data.chunk import Array, Chunk

class Expansion:
    n_features: int
    block_rows: int

class Shift(Expansion):
    def __init__(self, offsets: Array) -> None: ...

class Rows:
    n_rows: int
    n_features: int
    start: int
    def __init__(self, chunk: Chunk, expansion: Expansion | None = None) -> None: ...
    def dense(self, result: Array | None = None) -> Array: ...
    def times(self, coefs: Array) -> Array: ...
    def weighted_sum(self, factors: Array, result: Array | None = None) -> Array: ...

class Window:
    chunks: list[Rows]
    def __init__(self, chunks: Sequence[Rows]) -> None: ...
