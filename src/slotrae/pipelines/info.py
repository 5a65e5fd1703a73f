"""`info`: the contents of a model or a run. It loads no backbone, so it works offline."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from torch import Tensor

from slotrae.config import ModelConfig
from slotrae.hub import storage
from slotrae.model import SlotRAE
from slotrae.nn.glimpse import get_slot_size
from slotrae.runtime import devices
from slotrae.training.run_directory import RunDirectory
from slotrae.version import __version__


def info(model: SlotRAE | storage.ModelSource = None) -> dict[str, Any]:
    """Describe a model or a training run, without loading its backbone.

    Args:
        model: A `SlotRAE`, a model or run directory, or a hub id. None is the starter model.

    Returns:
        A JSON-serializable dictionary with `version` and `device`; `folder`, unless `model` is a `SlotRAE`; `run`, for
        a run; and, once there are weights, `weights` (counts per network), `slot_size`, `model` and `trained`.

    Raises:
        SlotRAEError: If the model cannot be found, is corrupt or has a newer format.
    """
    device = model.device if isinstance(model, SlotRAE) else devices.choose_device()
    dtype_name = str(devices.get_compute_dtype(device)).removeprefix("torch.")
    description: dict[str, Any] = {
        "version": __version__,
        "device": f"{devices.get_hardware_name(device)}, {dtype_name}",
    }
    if isinstance(model, SlotRAE):
        return description | _describe_model(model.config, model.provenance, model.get_weights())
    run = RunDirectory(directory := storage.resolve_model_directory(model))
    description["folder"] = str(directory)
    if record := run.read_record():
        checkpoint = run.read_checkpoint()
        saved = f"step {checkpoint.step} of the {checkpoint.stage}" if checkpoint else "nothing yet"
        description["run"] = {"planned_steps": record.plan.steps, "saved": saved}
        if not run.has_model():
            return description
    config, provenance = storage.read_config(directory)
    return description | _describe_model(config, provenance, storage.read_tensors(directory / storage.WEIGHTS_FILE))


def _describe_model(config: ModelConfig, provenance: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    counts: Counter[str] = Counter()
    for name, tensor in weights.items():
        counts[name.split(".")[0]] += tensor.numel()
    return {
        "weights": dict(counts),
        "slot_size": get_slot_size(config.slots),
        "model": asdict(config),
        "trained": provenance,
    }
