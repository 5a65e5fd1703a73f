"""The `model` argument that every pipeline takes."""

from collections.abc import Callable

from slotrae.hub.storage import ModelSource
from slotrae.model import SlotRAE
from slotrae.runtime.devices import DeviceArgument

ModelArgument = SlotRAE | ModelSource | Callable[[], SlotRAE]
"""A model, its directory or hub id, or a function that loads one. Loading happens after the paths are checked."""


def load_model(model: ModelArgument, device: DeviceArgument = None) -> SlotRAE:
    """`device` applies only to a directory or a hub id."""
    if isinstance(model, SlotRAE):
        return model
    return model() if callable(model) else SlotRAE.from_pretrained(model, device)
