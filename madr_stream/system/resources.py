"""The memory budget and the thread count."""

import math
import re
from dataclasses import dataclass, field, replace

from ..errors import BudgetError, ParameterError
from .calls import available_cores

MB = 1 << 20
SMALLEST_MEMORY = 16 * MB
DATA_SHARE = 0.4  # of the memory; the solvers have the rest
_UNITS = {"": 1, "K": 1 << 10, "M": MB, "G": 1 << 30, "T": 1 << 40}


@dataclass(frozen=True)
class Resources:
    memory: int = 1 << 30
    threads: int = 1
    n_jobs: int | None = field(default=-1, compare=False)  # as given, for a worker to count its own cores
    room: int = field(default=0, compare=False)  # for decoded rows, which otherwise go to a temporary file

    @classmethod
    def parse(cls, memory: str | float = "1GB", n_jobs: int | None = -1, cores: int = 0) -> "Resources":
        """Read the `memory` and `n_jobs` settings. A negative `n_jobs` counts back from all cores."""
        cores = cores or available_cores()
        threads = 1 if n_jobs is None else int(n_jobs) if n_jobs > 0 else cores + 1 + int(n_jobs)
        size = parse_size(memory)
        resources = cls(size, max(1, min(threads, size // (8 * MB))), n_jobs)
        resources.require(SMALLEST_MEMORY, "reading data in chunks")
        return resources

    def with_room(self) -> "Resources":
        """These resources, with decoded rows allowed in memory. It is for data that is opened for one job."""
        return replace(self, room=int(self.data_bytes))

    @property
    def data_bytes(self) -> float:
        """The most that the rows may take."""
        return DATA_SHARE * self.memory

    @property
    def chunk_bytes(self) -> int:
        """The size of the chunk that one thread holds."""
        return min(16 * MB, self.memory // (16 * self.threads))

    def require(self, needed: float, job: str) -> None:
        if needed > self.memory:
            raise BudgetError(
                f"{job} needs memory={math.ceil(needed / MB)}MB, but memory is {self.memory / MB:.4g}MB"
            )


def parse_size(size: str | float) -> int:
    """Bytes, from a number or from text such as "512MB". A kilobyte is 1,024 bytes."""
    found = re.fullmatch(r"\s*(\d+\.?\d*(?:E\+?\d\d?)?)\s*(?:([KMGT])I?)?B?\s*", str(size).upper())
    if not found:
        raise ParameterError(f'memory must be a size such as "512MB" or "4GB", not {size!r}')
    return int(float(found[1]) * _UNITS[found[2] or ""])
