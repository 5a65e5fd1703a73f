"""The open images, their histories and the clipboard, within a memory limit. Only the getters are thread-safe."""

import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from PIL import Image

from slotrae.data.images.decoder import read_side_lengths
from slotrae.editing.regrouping import migrate_scene
from slotrae.errors import DataError, ImageError
from slotrae.inference import check_model_id
from slotrae.model import SlotRAE
from slotrae.pipelines.edit import reencode_scene
from slotrae.scene import Scene, scene_file
from slotrae.segmentation.geometry import get_size, resize_labels
from slotrae.studio import changes
from slotrae.studio.changes import Add, Copy, Edit, Move, Paste, Point, Remove, Reseed, Resize, SelectionChange, Split
from slotrae.studio.history import HistoryStep, ImageHistory, create_id, measure_memory
from slotrae.studio.selecting import ActiveSelection, SelectionEditor
from slotrae.studio.serialization import encode_preview

MAX_IMAGE_COUNT = 32
MIB = 2**20
_PREPARED_IMAGE_COUNT = 4  # selectors are cached for only this many images
_PASTE_OFFSET = 0.04  # of the image's sides, for each earlier instance of the object
_MAX_INPAINTED_FRACTION = 0.5  # of a selection; above it, the selection is of the inpainted pixels


@dataclass(frozen=True, eq=False)
class Clipboard:
    """It holds its own reference to the scene, so it outlives the image that it was copied from."""

    scene: Scene
    slots: list[int]
    instance_counts: Counter[str] = field(default_factory=Counter)
    """How often the object occurs in each image, by image id."""


class Workspace:
    def __init__(self, model: SlotRAE, memory_limit: int, selector: str | None = None) -> None:
        self.model, self.memory_limit = model, memory_limit
        self.images: dict[str, ImageHistory] = {}
        self.clipboard: Clipboard | None = None
        self._editor = SelectionEditor(model, selector)

    def get_image(self, image_id: str) -> ImageHistory:
        if image_id not in self.images:
            raise DataError("this image is no longer open")
        return self.images[image_id]

    def get_step(self, step_id: str) -> HistoryStep:
        # Iterates over copies, because previews are requested while an edit is rendered.
        for step in [step for history in list(self.images.values()) for step in list(history.steps)]:
            if step.id == step_id:
                return step
        raise DataError("that history step no longer exists; reload the page")

    def open_image(self, path: Path, name: str, image_id: str | None = None) -> ImageHistory:
        """Read an image or a scene file. This never evicts another image's history."""
        check_image_count(name, len(self.images))
        # A small file can decode to a huge image, so its size is checked before it is decoded.
        with suppress(ImageError):
            byte_count = 4 * math.prod(read_side_lengths(path))
            self._check_memory(name, measure_memory(self.images, self.clipboard) + byte_count)
        scene = Scene.load(path) if path.suffix.lower() == scene_file.SCENE_SUFFIX else self.model.encode(path)
        check_model_id(self.model, [scene := migrate_scene(self.model, scene)])
        step = HistoryStep(scene, encode_preview(self.render_image(scene)), None)
        original_preview = encode_preview(scene.photo) if scene.edited else step.preview
        history = ImageHistory(image_id or create_id(), name, original_preview, [step], saved_step_ids={step.id})
        self._check_memory(name, measure_memory(self.images, self.clipboard, history))
        if len(self.images) < _PREPARED_IMAGE_COUNT:
            self._editor.prepare_image(scene)
        self.images[history.id] = history
        return history

    def apply_change(self, history: ImageHistory, change: changes.Change) -> int:
        """Apply `change`, or raise and leave the image as it is. Return how many undo steps were evicted for it."""
        if isinstance(change, SelectionChange):
            return self._change_selection(history, change)
        if isinstance(change, Remove | Move | Resize | Copy) and history.selection is None:
            return 0  # as when a key is pressed twice while the first edit is rendered
        if isinstance(change, Edit):
            return self._apply_edit(history, change)
        match change.kind:
            case "copy":
                self.clipboard = None  # so that a paste after a failed copy does not add an older object
                clipboard = Clipboard(*self.resolve_selection(history), Counter([history.id]))
                self._check_required_memory("this copy", clipboard)
                self.clipboard = clipboard
                return self._evict_steps()
            case "undo":
                history.undo()
            case "redo":
                history.redo()
            case "close":
                del self.images[history.id]
        return 0

    def refine_selection(self, history: ImageHistory) -> ActiveSelection | None:
        """Replace a selection from `fast=True` with the final one. If that fails, the fast one becomes final."""
        if (selection := history.selection) and not selection.is_refined:
            history.selections[history.selection_index] = replace(selection, is_refined=True)
            history.selections[history.selection_index] = self._editor.refine_selection(history.step.scene, selection)
        return history.selection

    def resolve_selection(self, history: ImageHistory) -> tuple[Scene, list[int]]:
        """Return the current scene with the selection as slots, and their numbers."""
        if (selection := self.refine_selection(history)) is None:
            raise DataError(f"nothing is selected in {history.name}")
        scene = history.step.scene
        if scene.edited and not selection.slots:
            labels = scene.layout[resize_labels(selection.mask.to_tensor(), get_size(scene.layout))]
            if (labels < 0).sum() > _MAX_INPAINTED_FRACTION * len(labels):  # inpainted pixels belong to no slot
                scene = self._merge_edits(scene, history.step.slots)
        return self._editor.assign_slots(scene, selection)

    def render_image(self, scene: Scene) -> Image.Image:
        """Render at full size. It is recomputed from `scene.seed`, because a step stores only a preview."""
        return self.model.render(scene) if scene.edited else scene.photo

    def _change_selection(self, history: ImageHistory, change: SelectionChange) -> int:
        is_new = change == changes.Deselect() or getattr(change, "mode", None) == "replace"
        current = None if is_new else self.refine_selection(history)
        selection = self._editor.apply_change(history.step.scene, current, change)
        self._check_required_memory("this selection", selection)
        if is_new:
            history.reset_selection(selection)
        elif isinstance(change, changes.Cycle):
            history.selections[history.selection_index] = selection
        elif selection or current:
            history.push_selection(selection)
        return self._evict_steps()

    def _apply_edit(self, history: ImageHistory, edit: Edit) -> int:
        previous = history.step
        if isinstance(edit, Split):
            scene, slots = self._merge_edits(previous.scene, edit.slots), set[int]()
            step = HistoryStep(scene, previous.preview, edit.slots, history.selection)
        else:
            scene, slots = self._edit_scene(history, edit)
            step = HistoryStep(scene, encode_preview(self.render_image(scene)), previous.slots, history.selection)
        selection = ActiveSelection.from_slots(scene, slots) if slots else None
        self._check_required_memory("this edit", step, selection)
        history.steps[history.step_index + 1 :] = [step]
        history.step_index += 1
        history.reset_selection(selection)
        return self._evict_steps(previous)

    def _edit_scene(self, history: ImageHistory, edit: Edit) -> tuple[Scene, set[int]]:
        """Return the edited scene, and the slots to select in it."""
        scene = history.step.scene
        if isinstance(edit, Reseed):
            return scene.with_seed(scene.seed + 1), set()
        if isinstance(edit, Add | Paste):
            added = self._add_selection(scene, edit) if isinstance(edit, Add) else self._paste_clipboard(history, edit)
            return added, set(added.numbers) - set(scene.numbers)
        scene, slots = self.resolve_selection(history)
        if isinstance(edit, Move):
            return scene.move(slots, _to_point(np.add(scene.centre(slots), edit.by)), own_pixels=edit.own_pixels), {
                *slots
            }
        if isinstance(edit, Resize):
            scene = scene.resize(slots, edit.factor, own_pixels=edit.own_pixels)
            if edit.anchor:
                scene = scene.move(slots, _transform_point(scene.centre(slots), edit.anchor, edit.anchor, edit.factor))
            return scene, set(slots)
        return scene.remove(slots), set()

    def _add_selection(self, scene: Scene, edit: Add) -> Scene:
        source, slots = self.resolve_selection(self.get_image(edit.source))
        zoom = math.sqrt(math.prod(scene.photo.size) / math.prod(source.photo.size))
        at = _transform_point(source.centre(slots), edit.anchor, edit.at, zoom)
        return scene.add(source, slots, at=at, own_pixels=edit.own_pixels)

    def _paste_clipboard(self, history: ImageHistory, edit: Paste) -> Scene:
        """Each instance is offset towards the image's centre, so that it does not hide the previous one exactly."""
        if (clipboard := self.clipboard) is None:
            raise DataError("the clipboard is empty; select an object and copy it first")
        scene, at = history.step.scene, None
        if (count := clipboard.instance_counts[history.id]) and (edit.own_pixels or scene.has_pose):
            position = np.divide(clipboard.scene.centre(clipboard.slots), clipboard.scene.photo.size)
            offset = np.where(position < 0.5, 1, -1) * count * _PASTE_OFFSET
            at = _to_point((position + offset) % 1 * scene.photo.size)
        scene = scene.add(clipboard.scene, clipboard.slots, at=at, own_pixels=edit.own_pixels)
        clipboard.instance_counts[history.id] += 1
        return scene

    def _merge_edits(self, scene: Scene, slot_count: int | None) -> Scene:
        return reencode_scene(self.model, scene, self.render_image(scene), slot_count)

    def _evict_steps(self, *protected_steps: HistoryStep) -> int:
        """Drop the most distant steps of the longest histories until the memory limit holds, and return their count."""
        required_steps = [*protected_steps, *(history.step for history in self.images.values())]
        evicted_count = 0
        while measure_memory(self.images, self.clipboard) > self.memory_limit:
            candidates = [each for each in self.images.values() if not set(each.steps).issubset(required_steps)]
            if (longest := max(candidates, key=lambda history: len(history.steps), default=None)) is None:
                break  # a refinement added candidates after the last check
            if longest.steps[0] in required_steps:
                longest.steps.pop()
            else:
                longest.steps.pop(0)
                longest.step_index -= 1
            evicted_count += 1
        return evicted_count

    def _check_required_memory(self, description: str, *new_objects: object) -> None:
        """Check that `new_objects` fit beside everything that is never evicted."""
        required = [(each.step, each.original_preview, each.selections) for each in self.images.values()]
        self._check_memory(description, measure_memory(required, self.clipboard, new_objects))

    def _check_memory(self, description: str, byte_count: int) -> None:
        if byte_count > self.memory_limit:
            raise DataError(
                f"{description} does not fit in the studio's {self.memory_limit // MIB} MiB; "
                "close an image, or start it with a larger --memory"
            )


def check_image_count(name: str, open_count: int) -> None:
    if open_count >= MAX_IMAGE_COUNT:
        raise DataError(f"{name} exceeds the limit of {MAX_IMAGE_COUNT} open images; close one")


def _to_point(values: np.ndarray) -> Point:
    return float(values[0]), float(values[1])


def _transform_point(point: Point, source: Point, target: Point, zoom: float) -> Point:
    """Scale `point` by `zoom` about `source`, and move `source` to `target`."""
    return _to_point(np.subtract(point, source) * zoom + target)
