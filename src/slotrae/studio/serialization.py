"""Response bodies of bounded size: an image's state, its previews and its label map."""

import io
from typing import Any

import numpy as np
from PIL import Image

from slotrae.data.types import Size
from slotrae.drawing import PALETTE, PALETTE_SIZE
from slotrae.scene import Scene
from slotrae.segmentation.geometry import resize_labels
from slotrae.studio.history import ImageHistory
from slotrae.studio.selecting import ActiveSelection

PREVIEW_SIDE = 1600


def compute_preview_size(size: Size) -> Size:
    scale = min(1, PREVIEW_SIDE / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def encode_preview(image: Image.Image) -> bytes:
    if (size := compute_preview_size(image.size)) != image.size:
        image = image.resize(size, Image.Resampling.BILINEAR, reducing_gap=1)
    image.save(file := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return file.getvalue()


def encode_labels(scene: Scene) -> bytes:
    """Raw int16 labels. Not a PNG, since a browser may alter the colors that a page reads back."""
    return scene.layout.short().numpy().tobytes()


def serialize_selection(selection: ActiveSelection) -> dict[str, Any]:
    """`runs` holds the start and end offsets of the mask's runs, in row-major order at the preview's size."""
    size = compute_preview_size(selection.mask.size)
    mask = resize_labels(selection.mask.to_tensor(), size).numpy()
    return {
        "size": size,
        "runs": np.flatnonzero(np.diff(mask.ravel(), prepend=False, append=False)).tolist(),
        "points": selection.points,
        "negative_points": selection.negative_points,
        "candidate_index": selection.index,
        "candidate_count": len(selection.candidates),
        "refined": selection.is_refined,
    }


def serialize_state(history: ImageHistory) -> dict[str, Any]:
    step, scene = history.step, history.step.scene
    return {
        "step": step.id,
        "size": scene.photo.size,
        "label_map_size": scene.layout.shape[::-1],
        "objects": scene.objects,
        "colors": {number: PALETTE[3 * (number % PALETTE_SIZE) :][:3] for number in scene.numbers},
        "slots": step.slots,
        "encoded_slot_count": scene.encoded_slot_count,
        "edited": scene.edited,
        "changed": step.preview is not history.original_preview,
        "unsaved": step.id not in history.saved_step_ids,
        "undo": history.can_undo,
        "redo": history.can_redo,
        "undone": history.step_index < len(history.steps) - 1,
        "selection": history.selection and serialize_selection(history.selection),
    }
