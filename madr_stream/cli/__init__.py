"""The command line. Each command is a module with `add_arguments` and `run`; its docstring is its help."""

import gc
import io
import os
import signal
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib import import_module

from ..errors import BudgetError, DataError, ParameterError
from ..system.calls import descriptor_of
from ..system.urls import located
from .console import Parser, complain

COMMANDS = ("train", "tune", "update", "predict", "evaluate", "info", "convert", "export", "demo")
FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 130
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code. Without `argv`, it is the whole job of this process."""
    if argv is None:
        _take_over_process()
    words = sys.argv[1:] if argv is None else argv
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain("warning", message)
            with _starting() if argv is None else nullcontext():
                parser = _parser(words)
            arguments = parser.parse_args(words or ["--help"])
            _locate_paths(arguments)
            if argv is None and not getattr(arguments, "scheduler", None):  # Dask compares what is installed
                sys.meta_path.insert(0, _WithoutPandas())
            # An output that goes to standard output must not have the command's report mixed into it.
            taken = _is_standard_output(getattr(arguments, "output", None))
            with redirect_stdout(sys.stderr if taken else sys.stdout):
                arguments.run(arguments)
            sys.stdout.flush()
        return 0
    except SystemExit as stop:
        return int(stop.code or 0) if words else BAD_USAGE
    except KeyboardInterrupt:
        complain("stopped", "interrupted")
        return INTERRUPTED
    except BrokenPipeError:  # the reader has all that it wants, as with `| head`
        return 0
    except ParameterError as error:
        complain("error", error)
        return BAD_USAGE
    except (DataError, BudgetError, ImportError) as error:
        complain("error", error)
    except OSError as error:
        complain(
            "error", f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
        )
    except MemoryError:
        complain("error", "the machine ran out of memory; lower --memory")
    finally:
        if argv is None:
            _drop_unwritable_output()
    return FAILED


def _parser(words: Sequence[str]) -> Parser:
    parser = Parser(
        prog="madr-stream", description="Certified support vector regression on files of any size."
    )
    if "--version" in words:
        from importlib.metadata import version

        parser.version = f"madr-stream {version('madr-stream')}"  # type: ignore[attr-defined]
    parser.add_argument("--version", action="version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in words[:1] if words and words[0] in COMMANDS else COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    return parser


def _locate_paths(arguments: Namespace) -> None:
    """From here on, a URL prints without its secrets."""
    for name in vars(arguments).keys() & {"data", "model", "output", "plot", "checkpoint"}:
        if value := getattr(arguments, name):
            setattr(arguments, name, list(map(located, value)) if isinstance(value, list) else located(value))


class _WithoutPandas:
    """An import hook under which pandas is not installed.

    No command uses pandas, but PyArrow imports it if it can, which takes 0.2 s and 40 MB. The usual
    `sys.modules["pandas"] = None` will not do: PyArrow's compiled import takes that None for the module.
    """

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("the command line runs without pandas", name=name)


@contextmanager
def _starting() -> Iterator[None]:
    """Pause garbage collection and signals for imports, which make no garbage and mishandle a Ctrl-C."""
    gc.disable()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
    # Passes hold BLAS to one thread. Its others would only spin, and take cores from ours.
    for name in ("OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):  # the second is for Apple's
        os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _is_standard_output(path: str | None) -> bool:
    descriptor = descriptor_of(path) if path else None
    return descriptor is not None and os.path.sameopenfile(descriptor, 1)


def _take_over_process() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
            # SystemExit unwinds the stack, which removes unfinished files.
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _drop_unwritable_output() -> None:
    """Discard what a standard stream will not take, or Python reports the failure again at exit."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
