from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

def copy_columns(parts: Sequence[NDArray[Any]], out: NDArray[Any]) -> None: ...
def unshuffle(planes: Any, out: NDArray[Any], width: int) -> None: ...
