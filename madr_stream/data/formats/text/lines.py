"""Text files as blocks of whole lines, parsed on threads in bounded memory."""

import math
import os
from collections.abc import Callable, Iterator
from itertools import chain, cycle
from typing import Any, NamedTuple

import numpy as np

from ...._core.libsvm import PADDING
from ....errors import BudgetError, DataError
from ....system.resources import MB, Resources
from ....system.threads import Result, in_turn
from ..stream import Stream

LONGEST_LINE = 256 * MB
NOT_TEXT = "this is not UTF-8 text; unpack the file, or save it again as UTF-8"
_BLOCK = 1_000_000  # larger blocks leave the cache, and smaller ones spend their time changing threads
_MOST_THREADS = 8  # reading and spooling go a block at a time, and cannot keep up with more
_GROWTH = 8  # the memory that parsing takes, for each byte of a long line


class Block(NamedTuple):
    """text[:length] is whole lines, and padding follows. Blocks in use together differ in `slot`."""

    text: bytearray
    length: int
    slot: int


class Lines:
    """A file, or "-" for standard input. Its reader keeps `line` at the next block's first line."""

    def __init__(self, path: str, resources: Resources, quoted: bool = False):
        self._stream = Stream(path)
        self.name, self.line = self._stream.name, 1
        self._resources, self._quoted = resources, quoted
        self._threads = min(resources.threads, _MOST_THREADS)
        self._cost = _GROWTH * (self._threads + 1)
        self._largest_size = resources.memory // (4 * self._cost)
        self._size = min(_BLOCK, self._largest_size)
        self._failure: tuple[type[Exception], str] | None = None
        if not self._stream.packed and os.path.isfile(path) and os.path.getsize(path) <= self._size:
            self._threads = 1
        self._blocks = self._read()

    def __enter__(self) -> "Lines":
        return self

    def __exit__(self, *failure: Any) -> None:
        self._stream.__exit__(*failure)

    def take(self, lines: int) -> bytearray:
        """Remove this many lines or more from the front, or as many as fit in memory."""
        head = bytearray()
        for text, length, _ in self._blocks:
            head += text[:length]
            if count_lines(head) >= lines or len(head) * self._cost > self._resources.memory:
                return head
        self._raise_failure(count_lines(head))
        return head

    def put_back(self, text: bytearray) -> None:
        self._blocks = chain([Block(text + bytes(PADDING), len(text), -1)], self._blocks)

    def allow_for(self, overhead: int, job: str, size: int = 0) -> int:
        """Choose the threads and the block size for a parser that needs `overhead` bytes for each block.

        Returns the memory that this leaves for the decoded rows.
        """
        self._resources.require(1.5 * overhead, f"{self.name}: {job}")
        self._threads = min(self._threads, int(self._resources.memory / (1.5 * overhead)))
        self._size = min(max(self._size, overhead // 8, size), self._largest_size)
        return min(self._resources.room, self._resources.memory - int(1.5 * overhead * self._threads))

    def parse(self, parse: Callable[[Block], Result], keep: Callable[[Result], None]) -> None:
        """`parse` each block, and `keep` the results in order. After that, the block's slot is reused."""
        in_turn(parse, keep, self._blocks, self._threads)
        self._raise_failure()

    def error(self, lines_on: int, cause: str) -> DataError:
        return DataError(f"{self.name}, line {self.line + lines_on}: {cause}")

    def _raise_failure(self, lines_on: int = 0) -> None:
        # Reading runs ahead of parsing, so a failure waits until its line number is known.
        if self._failure:
            kind, cause = self._failure
            raise kind(*self.error(lines_on, cause).args)

    def _read(self) -> Iterator[Block]:
        longest = min(LONGEST_LINE, self._resources.memory // self._cost)
        buffers = [bytearray() for _ in range(self._threads + 1)]
        rest = bytearray()
        try:
            for slot in cycle(range(len(buffers))):
                length = 0
                while not length:
                    if len(rest) > longest:
                        return self._refuse_line(len(rest))
                    size = min(max(self._size, 2 * len(rest)), longest + 1)
                    if len(buffers[slot]) <= size + PADDING:
                        buffers[slot] = bytearray(size + PADDING + 1)
                    text = buffers[slot]
                    text[: len(rest)] = rest
                    filled = len(rest) + self._stream.file.readinto(memoryview(text)[len(rest) : size])
                    if filled < size:
                        if filled:
                            text[filled : filled + 1] = b"\n"
                            yield Block(text, filled + (text[filled - 1] not in b"\r\n"), slot)
                        return
                    length = self._last_line_end(text, filled)
                    rest = text[length:filled]
                yield Block(text, length, slot)
        except self._stream.damage as error:
            self._failure = DataError, f"from about here the file is cut off or damaged ({error})"

    def _last_line_end(self, text: bytearray, filled: int) -> int:
        # A final CR may be half of a CRLF.
        end = 1 + text.rfind(b"\n", 0, filled) or 1 + text.rfind(b"\r", 0, filled - 1)
        if self._quoted and text.find(b'"', 0, end) >= 0 and _count(text, b'"', end) % 2:
            cut, inside = end, 1  # back out of a quoted cell that holds line ends
            while cut and inside:
                cut, after = 1 + text.rfind(b"\n", 0, cut - 1), cut
                inside ^= text.count(b'"', cut, after) % 2
            return cut or end
        return end

    def _refuse_line(self, length: int) -> None:
        while length <= LONGEST_LINE and (piece := self._stream.file.readline(MB)):
            length += len(piece)
            if b"\n" in piece or b"\r" in piece:
                break
        if length > LONGEST_LINE:
            self._failure = DataError, f"the line is longer than the limit of {LONGEST_LINE // MB}MB"
        else:
            needed = math.ceil((length + 1) * self._cost / MB)
            self._failure = BudgetError, f"a line of {length:,} bytes needs memory={needed}MB"


def count_lines(text: bytearray, length: int | None = None) -> int:
    ends = _count(text, b"\n", length)
    if text.find(b"\r", 0, length) >= 0:
        ends += text.count(b"\r", 0, length) - text.count(b"\r\n", 0, length)
    return ends


def _count(text: bytearray, byte: bytes, length: int | None) -> int:
    """Count a byte, faster than `bytearray.count` and without the GIL."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8)[:length] == byte[0]))
