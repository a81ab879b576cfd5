"""Work spread over threads, with bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import repeat
from typing import TypeVar

from .blas import SINGLE_THREADED

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_order(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Like `map`, on threads that run at most one item each ahead of the consumer."""
    return _pipeline(lambda item, _: function(item), items, threads)


def in_turn(
    prepare: Callable[[Item], Result], finish: Callable[[Result], None], items: Iterable[Item], threads: int
) -> None:
    """`prepare` items side by side, and `finish` them in order, each on the thread whose cache holds it."""

    def step(item: Item, before: Future[None] | None) -> None:
        prepared = prepare(item)
        if before:
            before.result()  # after a failure, nothing more is finished
        finish(prepared)

    for _ in _pipeline(step, items, threads):
        pass


def _pipeline(step: Callable[..., Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """The results of step(item, the future of the item before or None), in order."""
    if threads == 1:
        yield from map(step, items, repeat(None))
        return
    running: deque[Future[Result]] = deque()
    with _pool(threads) as pool:
        for item in items:
            running.append(pool.submit(step, item, running[-1] if running else None))
            if len(running) > threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _pool(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "madr-stream", SINGLE_THREADED.initializer())


_caller = threading.local()
os.register_at_fork(after_in_child=lambda: vars(_caller).clear())


@contextmanager
def _helpers(count: int) -> Iterator[list[ThreadPoolExecutor]]:
    """The calling thread's first idle helpers. They are kept: starting one can cost more than a prediction.

    A thread's heap holds on to what it has freed, so a few large tasks must not wander among many threads.
    """
    idle: list[ThreadPoolExecutor] = vars(_caller).setdefault("idle", [])
    taken, idle[:count] = idle[:count], []
    taken += [_pool(1) for _ in range(count - len(taken))]
    try:
        yield taken
    finally:
        idle[:0] = taken


def in_parallel(
    tasks: Sequence[Callable[[], Result]], threads: int, stopping: threading.Event | None = None
) -> list[Result]:
    """The results of the tasks, in order. The calling thread takes part. A failure sets `stopping`."""
    if len(tasks) < 2:
        return [task() for task in tasks]
    results: dict[int, Result] = {}
    waiting, stop = iter(range(len(tasks))), stopping or threading.Event()

    def work() -> None:
        try:
            for number in waiting:
                if not stop.is_set():
                    results[number] = tasks[number]()
        except BaseException:
            stop.set()
            raise

    with _helpers(min(threads, len(tasks)) - 1) as pools:
        helpers = [pool.submit(work) for pool in pools]
        try:
            work()
            for helper in helpers:
                if not helper.cancel():  # one that has not begun would find nothing to do
                    helper.result()
        except BaseException:
            stop.set()
            wait([helper for helper in helpers if not helper.cancel()])
            raise
    return [results[number] for number in sorted(results)]
