"""Translates out-of-memory, disk and connection errors into messages that say how to recover."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from slotrae.errors import OutputError, TrainingError
from slotrae.training import distributed


@contextmanager
def translate_memory_errors(micro_batch_size: int = 1) -> Iterator[None]:
    """`micro_batch_size` is the number of images in one forward pass; above 1, the message advises halving it."""
    try:
        yield
    except RuntimeError as error:
        if "DefaultCPUAllocator" in str(error):
            raise TrainingError("the CPU ran out of memory; lower training.micro_batch or the model's size") from error
        if not (isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)):  # MPS has no error class
            raise
        advice = (
            f"repeat the command with --set training.micro_batch={(micro_batch_size + 1) // 2}, for the same updates"
            if micro_batch_size > 1
            else "stop other processes that use it and repeat the command, or train a smaller preset"
        )
        raise TrainingError(f"the GPU ran out of memory; {advice}. The last checkpoint, if any, is kept") from error


@contextmanager
def translate_system_errors() -> Iterator[None]:
    try:
        with translate_memory_errors():
            yield
    except OSError as error:
        if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM) and not isinstance(error, OutputError):
            raise OutputError(f"cannot access {error.filename} ({error.strerror}); check its permissions") from error
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise TrainingError(
            f"the disk of the run or its cache is full ({error.strerror}); free some space and repeat the command. "
            "The last checkpoint, if any, is kept"
        ) from error
    except RuntimeError as error:
        if distributed.get_world_size() == 1 or "gloo" not in str(error):  # a lost peer has no error class
            raise
        raise TrainingError(
            "another process of this run has stopped or cannot be reached; see its message, then repeat the command"
        ) from error
