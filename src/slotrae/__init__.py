"""Split images into objects, rebuild them and edit them, learned without labels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slotrae.errors import SlotRAEError
from slotrae.version import __version__ as __version__

if TYPE_CHECKING:
    from slotrae.editing.selection import Selection
    from slotrae.evaluation import evaluate
    from slotrae.model import SlotRAE
    from slotrae.pipelines.demo import demo
    from slotrae.pipelines.discover import discover
    from slotrae.pipelines.edit import edit
    from slotrae.pipelines.edit_directory import edit_directory
    from slotrae.pipelines.export import export
    from slotrae.pipelines.info import info
    from slotrae.pipelines.reconstruct import reconstruct
    from slotrae.pipelines.search import search
    from slotrae.pipelines.segment import segment
    from slotrae.scene import Scene
    from slotrae.segmentation.instances import Instance
    from slotrae.studio.launch import open_studio
    from slotrae.tracking import Tracker
    from slotrae.training.train import train

__all__ = [
    "Instance",
    "Scene",
    "Selection",
    "SlotRAE",
    "SlotRAEError",
    "Tracker",
    "demo",
    "discover",
    "edit",
    "edit_directory",
    "evaluate",
    "export",
    "info",
    "open_studio",
    "reconstruct",
    "search",
    "segment",
    "train",
]

# Imported on first use, so that `import slotrae` and `slotrae --help` load no torch.
_LAZY_IMPORTS = {
    "Instance": "segmentation.instances",
    "Scene": "scene",
    "Selection": "editing.selection",
    "SlotRAE": "model",
    "Tracker": "tracking",
    "demo": "pipelines.demo",
    "discover": "pipelines.discover",
    "edit": "pipelines.edit",
    "edit_directory": "pipelines.edit_directory",
    "evaluate": "evaluation",
    "export": "pipelines.export",
    "info": "pipelines.info",
    "open_studio": "studio.launch",
    "reconstruct": "pipelines.reconstruct",
    "search": "pipelines.search",
    "segment": "pipelines.segment",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_IMPORTS:
        raise AttributeError(f"module 'slotrae' has no attribute {name!r}")
    return getattr(import_module(f"slotrae.{_LAZY_IMPORTS[name]}"), name)
