"""Reading third-party weight files (safetensors, and both `torch.save` formats) without running pickle code."""

import pickle
import zipfile
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from slotrae.errors import ModelError, summarize_error

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "LongStorage": torch.int64,
}


def read_state_dict(path: Path) -> dict[str, Any]:
    """The state dict in `path`, on the CPU."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if zipfile.is_zipfile(path):
            return torch.load(path, "cpu", weights_only=True)
        with path.open("rb") as file:
            return _read_legacy_state_dict(file)
    except Exception as error:  # a corrupt pickle stream can raise any exception type
        raise ModelError(
            f"cannot read weights from {path} ({summarize_error(error)[:160]}); download it again"
        ) from error


class _StateDict(dict[str, Any]):
    """Replaces `OrderedDict`. Unlike `dict`, it accepts the `_metadata` attribute that state dicts carry."""


class _TensorRecord(NamedTuple):
    storage: tuple[torch.dtype, str]  # dtype and key
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _RecordUnpickler(pickle.Unpickler):
    """Maps a state dict's few global names to plain records. It imports nothing, and rejects every other name."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return lambda items=(): _StateDict(items)
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _TensorRecord(*arguments[:4])
            case "torch", _ if name in _STORAGE_DTYPES:
                return _STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only tensors are loaded")

    def persistent_load(self, persistent_id: Any) -> tuple[torch.dtype, str]:
        _, dtype, key, _, _, storage_view = persistent_id
        if storage_view is not None:
            raise pickle.UnpicklingError("storage views are not supported")
        return dtype, key


def _read_legacy_state_dict(file: IO[bytes]) -> dict[str, Tensor]:
    """The pre-zip format, which `weights_only=True` rejects: five pickles, then each storage's length and bytes."""
    if _RecordUnpickler(file).load() != _LEGACY_MAGIC_NUMBER:
        raise pickle.UnpicklingError("it is not a PyTorch file")
    _protocol, _system, records, keys = (_RecordUnpickler(file).load() for _ in range(4))
    dtypes = {key: dtype for (dtype, key), *_ in records.values()}
    storages = {}
    for key in keys:
        byte_count = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
        if len(content := file.read(byte_count)) != byte_count:
            raise EOFError("it is truncated")
        storages[key] = torch.frombuffer(bytearray(content), dtype=dtypes[key])
    return {
        str(name): storages[key].as_strided(shape, strides, offset)
        for name, ((_, key), offset, shape, strides) in records.items()
    }
