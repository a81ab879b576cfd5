"""Usage errors and messages. It imports no heavy library, so it works before those are loaded."""

import argparse
import re
import sys
from contextlib import suppress
from typing import Any, NoReturn, TextIO

from ..errors import ParameterError
from ..system.urls import redacted


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any):
        super().__init__(allow_abbrev=False, **settings)
        self._negative_number_matcher = re.compile(r"-\.?\d")  # or -1e-3 is taken for an option

    def error(self, message: str) -> NoReturn:
        raise ParameterError(f"{message}; see `{self.prog} --help`")


def printable(text: object) -> str:
    """With control characters spelled out, so that no name from a file can command the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def say(text: str = "", file: TextIO | None = None) -> None:
    """Print a line of a report. If the reader has gone, as with `| head`, the command still does its work."""
    with suppress(BrokenPipeError):
        print(text, file=file)


def complain(kind: str, message: object) -> None:
    erase_bar = "\r\x1b[K" if sys.stderr.isatty() else ""
    say(f"{erase_bar}madr-stream: {kind}: {printable(redacted(str(message)))}", file=sys.stderr)
