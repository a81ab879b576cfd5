"""Holding BLAS to one thread while ours run: its own would only compete with them."""

import os
import sys
import threading
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


class _SingleThreaded:
    """The limit is the whole process's, so jobs that overlap share it, and the last one lifts it."""

    def __init__(self) -> None:
        self._lock, self._holders = threading.Lock(), 0
        self._limit: Any = None

    def hold(self) -> None:
        with self._lock:
            if not self._holders:
                self._limit = _libraries("scipy.linalg" in sys.modules).limit(limits=1, user_api="blas")
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._limit.restore_original_limits()

    __enter__ = hold

    def __exit__(self, *_: object) -> None:
        self.release()

    def unlock(self) -> None:
        self._lock = threading.Lock()


@cache
def _libraries(with_scipy: bool) -> ThreadpoolController:
    """The loaded BLAS libraries. `with_scipy` is the cache's key, since importing SciPy adds one."""
    return ThreadpoolController()


SINGLE_THREADED = _SingleThreaded()
os.register_at_fork(after_in_child=SINGLE_THREADED.unlock)
