from typing import Any

from ..data.chunk import Array
from .rows import Expansion

class KernelExpansion(Expansion):
    sparse: bool
    def __init__(
        self,
        products: Any,
        centre: Array,
        quadratic: Array,
        linear: Array,
        landmark_terms: Array,
        degree: int,
    ) -> None: ...
