"""An open image and its undo history."""

import secrets
from dataclasses import dataclass, field, is_dataclass

import numpy as np
from PIL import Image
from torch import Tensor

from slotrae.scene import Scene
from slotrae.studio.selecting import ActiveSelection

MAX_SELECTION_STEPS = 50


def create_id() -> str:
    return secrets.token_hex(8)  # random, so that ids from before a server restart are never valid


@dataclass(frozen=True, eq=False)
class HistoryStep:
    scene: Scene
    preview: bytes
    slots: int | None
    """The requested slot count; None lets the model choose."""
    previous_selection: ActiveSelection | None = None
    """The selection before this edit. An undo restores it, so that it can be corrected."""
    id: str = field(default_factory=create_id)

    def __post_init__(self) -> None:
        _ = self.scene.layout, self.scene.objects  # cached now, so that `measure_memory` counts them


@dataclass(eq=False)
class ImageHistory:
    id: str
    name: str
    original_preview: bytes
    """A preview of the unedited image."""
    steps: list[HistoryStep]
    step_index: int = 0
    selections: list[ActiveSelection | None] = field(default_factory=lambda: [None])
    """A selection in the current step, and its corrections. Undo and redo traverse these before `steps`."""
    selection_index: int = 0
    saved_step_ids: set[str] = field(default_factory=set)
    """The steps that were opened from a file or downloaded."""

    @property
    def step(self) -> HistoryStep:
        return self.steps[self.step_index]

    @property
    def selection(self) -> ActiveSelection | None:
        return self.selections[self.selection_index]

    @property
    def can_undo(self) -> bool:
        return self.selection_index > 0 or self.step_index > 0

    @property
    def can_redo(self) -> bool:
        return self.selection_index < len(self.selections) - 1 or self.step_index < len(self.steps) - 1

    def reset_selection(self, selection: ActiveSelection | None) -> None:
        self.selections, self.selection_index = [selection], 0

    def push_selection(self, selection: ActiveSelection | None) -> None:
        self.selections = [*self.selections[: self.selection_index + 1], selection][-MAX_SELECTION_STEPS:]
        self.selection_index = len(self.selections) - 1

    def undo(self) -> None:
        if self.selection_index > 0:
            self.selection_index -= 1
        elif self.step_index > 0:
            self.reset_selection(self.step.previous_selection)
            self.step_index -= 1

    def redo(self) -> None:
        if self.selection_index < len(self.selections) - 1:
            self.selection_index += 1
        elif self.step_index < len(self.steps) - 1:
            self.reset_selection(None)
            self.step_index += 1


def measure_memory(*roots: object) -> int:
    """Return the bytes of the images, arrays and buffers reachable from `roots`. Shared objects count once."""
    byte_count, visited_ids, pending = 0, set(), list(roots)
    while pending:
        if id(item := pending.pop()) in visited_ids:
            continue
        visited_ids.add(id(item))
        if isinstance(item, Image.Image):
            byte_count += item.width * item.height * (1 if item.mode in ("1", "L", "P") else 4)
        elif isinstance(item, Tensor | np.ndarray):
            byte_count += item.nbytes
        elif isinstance(item, bytes):
            byte_count += len(item)
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, dict):
            pending += item.values()
        elif is_dataclass(item):
            pending += vars(item).values()
    return byte_count
