"""Short rounds, as calls from worker to worker, which save the 15 ms or more that a round of tasks costs.

It has no recovery of its own. If a call fails or is slow, the same round is run as tasks, and a shard that
has already answered it gives the same reply again.
"""

import asyncio
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from distributed import Client, Worker, get_worker
from distributed.protocol import to_serialize

from .messages import Message
from .shard import Reply, Shard, merged_on_worker

OPERATION = "madr_stream_round"
PATIENCE = 2.0  # seconds


class Place(NamedTuple):
    """Where a shard is."""

    worker: str
    key: Any


Tree = Place | list["Tree"]  # the replies of a list are merged where its first shard is


def home(tree: Tree) -> str:
    return tree.worker if isinstance(tree, Place) else home(tree[0])


def listen() -> None:
    """Let the worker that runs this task take calls."""
    worker = get_worker()

    async def handle(request: _Request) -> dict[str, Any]:
        try:
            return {"reply": to_serialize(await _answer(worker, request.tree, request.arguments))}
        except Exception as error:  # for the tasks to report
            traceback.clear_frames(error.__traceback__)  # or a cycle through its futures keeps the shard
            return {}

    worker.handlers.setdefault(OPERATION, handle)


def relayed(client: Client, direct: bool, trees: Sequence[Tree], *arguments: Any) -> list[Reply] | None:
    """Each tree's reply to `Shard.run`, or None if there is not one from all."""

    def call(worker: str, **request: Any) -> Any:
        if direct:
            return getattr(client.rpc(worker), OPERATION)(**request)
        return client.scheduler.proxy(worker=worker, msg={"op": OPERATION, **request})

    async def ask() -> list[Reply] | None:
        try:
            return await asyncio.wait_for(_ask(call, trees, arguments), PATIENCE)
        except Exception:  # the tasks will meet it again, unless it was the network's
            return None

    return client.sync(ask)


async def _ask(call: Callable[..., Any], trees: Sequence[Tree], arguments: tuple[Any, ...]) -> list[Reply]:
    answers = await asyncio.gather(
        *(call(home(tree), request=to_serialize(_Request(tree, arguments))) for tree in trees)
    )
    return [answer["reply"] for answer in answers]


class _Request:
    """Dask pickles this whole, where it would take lists and tuples apart."""

    def __init__(self, tree: Tree, arguments: tuple[Any, ...]):
        self.tree, self.arguments = tree, arguments


async def _answer(worker: Worker, tree: Tree, arguments: tuple[Any, ...]) -> Reply:
    in_thread = partial(asyncio.get_running_loop().run_in_executor, worker.executors["default"])
    if isinstance(tree, Place):
        shard = cast(Shard, worker.data[tree.key])
        return await in_thread(shard.run_if_current, worker.address, *arguments)

    def call(address: str, **request: Any) -> Any:
        return getattr(worker.rpc(address), OPERATION)(**request)

    own, others = await asyncio.gather(_answer(worker, tree[0], arguments), _ask(call, tree[1:], arguments))
    message: Message = arguments[0]
    return await in_thread(merged_on_worker, message, own, *others)
