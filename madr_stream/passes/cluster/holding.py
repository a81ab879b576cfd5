"""Keeps a shard's state when Dask spills it, since its pickle has no dual values.

Dask gives back the spilled object itself for as long as something else refers to it.
"""

from typing import Any
from weakref import WeakSet

from distributed import Status, Worker, get_worker

from .shard import Shard

INTERVAL = 0.1  # seconds
_held: WeakSet[Shard] = WeakSet()


def hold(key: Any, shard: Shard) -> None:
    """Until Dask releases the key, or the worker is so short of memory that it pauses."""
    if shard not in _held:
        _held.add(shard)
        worker = get_worker()
        worker.loop.add_callback(_renew, worker, key, shard)


def _renew(worker: Worker, key: Any, shard: Shard) -> None:
    if key in worker.data and worker.status == Status.running:
        worker.loop.call_later(INTERVAL, _renew, worker, key, shard)
    else:
        _held.discard(shard)
