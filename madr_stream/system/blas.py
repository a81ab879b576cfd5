"""Holding BLAS to one thread while ours run: its own would only compete with them, and round differently.

The limit of MKL, and of OpenBLAS on OpenMP, is the calling thread's. That of the others is the process's.
"""

import os
import sys
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from threadpoolctl import ThreadpoolController


class _Libraries(NamedTuple):
    by_thread: ThreadpoolController
    by_process: ThreadpoolController
    none: ThreadpoolController


def _libraries() -> _Libraries:
    return _loaded("scipy.linalg" in sys.modules)


@cache
def _loaded(with_scipy: bool) -> _Libraries:
    """`with_scipy` is the cache's key, since importing SciPy adds a library."""
    blas = ThreadpoolController().select(user_api="blas")
    by_thread = blas.select(internal_api="mkl", threading_layer="openmp")
    others = [each.filepath for each in blas.lib_controllers if each not in by_thread.lib_controllers]
    return _Libraries(by_thread, blas.select(filepath=others), blas.select())


class _Limit:
    """Jobs that overlap share it, and the last one lifts it.

    threadpoolctl ignores all other threads until the one that has set a limit leaves a `with`. So each change
    is made within an empty one.
    """

    _holders = 0
    _limit: Any = None

    def hold(self, libraries: ThreadpoolController) -> None:
        if libraries and not self._holders:
            with _libraries().none.limit():
                self._limit = libraries.limit(limits=1)
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if self._limit and not self._holders:
            with _libraries().none.limit():
                self._limit.restore_original_limits()


class _ThreadsLimit(_Limit, threading.local):
    pass


class _SingleThreaded:
    def __init__(self) -> None:
        self._lock, self._shared, self._own = threading.Lock(), _Limit(), _ThreadsLimit()

    def hold(self) -> None:
        libraries = _libraries()
        self._own.hold(libraries.by_thread)
        with self._lock:
            self._shared.hold(libraries.by_process)

    def initializer(self) -> Callable[[], None]:
        """For a pool's threads. Were they to look for the libraries, they could deadlock with an import."""
        return partial(self._own.hold, _libraries().by_thread)

    def release(self) -> None:
        self._own.release()
        with self._lock:
            self._shared.release()

    __enter__ = hold

    def __exit__(self, *_: object) -> None:
        self.release()

    def unlock(self) -> None:
        self._lock = threading.Lock()


SINGLE_THREADED = _SingleThreaded()
os.register_at_fork(after_in_child=SINGLE_THREADED.unlock)
