"""The `slotrae` command. Results go to stdout, and progress and errors to stderr.

Each subcommand turns flags into one call of the library, which is imported only then. A subcommand that
has `--json` returns its output as a string.
"""

import functools
import inspect
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any

import tyro

from slotrae.cli.batch import reconstruct, segment
from slotrae.cli.demo import demo
from slotrae.cli.discover import discover, search
from slotrae.cli.edit import edit
from slotrae.cli.evaluate import evaluate
from slotrae.cli.export import export
from slotrae.cli.info import info
from slotrae.cli.studio import studio
from slotrae.cli.train import train
from slotrae.errors import SlotRAEError, summarize_error

_COMMANDS = (demo, train, segment, discover, search, reconstruct, edit, studio, evaluate, export, info)
_MEMORY_ADVICE = {  # by the parameter that a command must have
    "device": "try --device cpu if a GPU is full",
    "fast": "pass --fast",
    "set": "lower --set training.batch=N",
    "size": "lower --size",
    "memory": "lower --memory",
    "remove": "scale the image down",
}


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # file names need not be UTF-8
    _raise_malloc_trim_threshold()
    log = logging.getLogger("slotrae")
    log.setLevel(logging.INFO)
    log.addHandler(handler := logging.StreamHandler())
    previous_sigterm_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        tyro.extras.subcommand_cli_from_dict(
            {command.__name__: _wrap_command(command) for command in _COMMANDS},
            prog="slotrae",
            description="Segment, reconstruct and edit images with object slots that are learned without labels.",
            args=arguments,
            config=(tyro.conf.FlagCreatePairsOff,),
        )
    except SlotRAEError as error:
        sys.exit(f"slotrae: {error}")
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        sys.exit(f"slotrae: {summarize_error(error)}; check the path, its permissions and the free space")
    except KeyboardInterrupt:
        print("slotrae: interrupted; a training run or a batch job resumes with the same command", file=sys.stderr)
        sys.exit(130)
    finally:
        log.removeHandler(handler)
        signal.signal(signal.SIGTERM, previous_sigterm_handler)


def _raise_malloc_trim_threshold() -> None:
    """glibc keeps up to twice the largest block that it has seen freed, which it caps at 32 MiB.

    Left lower, it returns each layer's attention matrix to the system, and faults it in again for the next layer.
    """
    bytes(31 << 20)


def _wrap_command(command: Callable[..., str | None]) -> Callable[..., None]:
    """Add what all subcommands share: a clean stdout under `--json`, and one line when memory runs out."""

    @functools.wraps(command)
    def run_command(*arguments: Any, **options: Any) -> None:
        try:
            with _redirect_stdout_to_stderr() if options.get("json") else nullcontext():
                output = command(*arguments, **options)
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            advice = [text for name, text in _MEMORY_ADVICE.items() if name in inspect.signature(command).parameters]
            sys.exit(f"slotrae: out of memory; {', or '.join(['close other programs', *advice])}")
        if output is not None:
            print(output)

    return run_command


@contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Also at the file descriptor, to which native libraries and child processes write."""
    stdout_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)


def _is_out_of_memory(error: Exception) -> bool:
    from torch import OutOfMemoryError

    messages = ("can't allocate memory", "MPS backend out of memory")  # a CPU and an Apple GPU raise RuntimeError
    return isinstance(error, MemoryError | OutOfMemoryError) or any(message in str(error) for message in messages)
