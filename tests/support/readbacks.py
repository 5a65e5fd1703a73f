"""Finds, on a CPU, the operations that would make the host wait for an accelerator."""

import traceback

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_BLOCKING_OPERATIONS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"}


class ReadbackRecorder(TorchDispatchMode):
    """`locations` has the function in slotrae that issued each such operation."""

    def __init__(self):
        super().__init__()
        self.locations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        if name in _BLOCKING_OPERATIONS or any(index is not None and index.dtype == torch.bool for index in indices):
            self.locations.append(
                [frame.name for frame in traceback.extract_stack() if "slotrae" in frame.filename][-1]
            )
        return func(*args, **(kwargs or {}))
