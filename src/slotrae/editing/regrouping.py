"""Recomputing a scene's slots after its image or its regions changed, with its edits kept."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from slotrae.data.images.reader import resize_to_grid
from slotrae.inference import PixelContext, compute_region_slots, encode_regions
from slotrae.network import SlotNetwork
from slotrae.nn.glimpse import POSE_LAYER
from slotrae.nn.pixel_decoder import PIXELS_PER_TOKEN
from slotrae.scene import Scene
from slotrae.scene.regions import intersect_boxes
from slotrae.scene.scene import get_grouper_id
from slotrae.segmentation.geometry import compute_cell_coverage


def mask_scene(model: SlotNetwork, scene: Scene, context: PixelContext) -> Scene:
    """Return the scene as encoded with the hole masked. Slots that an edit placed keep their vectors.

    The backbone's tokens around an object describe it, so a generator that read them would generate it again.
    """
    placed = {number for layer in scene.layers for number in layer.numbers}
    features, slots, is_visible = _recompute_slots(
        model, scene, context, scene.source_layout, set(scene.numbers) - placed
    )
    rows = [row for row, number in enumerate(scene.numbers) if is_visible[row] or number in placed]
    rows = rows or list(range(len(scene)))
    numbers = tuple(scene.numbers[row] for row in rows)
    return replace(scene, features=features, slots=slots[rows], masks=scene.masks[rows], numbers=numbers)


def migrate_scene(model: SlotNetwork, scene: Scene) -> Scene:
    """Return `scene` with `model`'s slots if a model that differs only in its renderer encoded it; else as it is.

    The slots are computed from the scene's own image, with the placed objects pasted in.
    """
    if scene.model_id == model.model_id or get_grouper_id(scene.model_id) != get_grouper_id(model.model_id):
        return scene
    slots = _recompute_slots(model, scene, _composite_layers(scene), scene.layout, scene.numbers)[1]
    slots[:, POSE_LAYER] = scene.slots[:, POSE_LAYER]
    return replace(scene, slots=slots, model_id=model.model_id)


def seed_selected_slot(model: SlotNetwork, previous: Scene, scene: Scene, number: int) -> Scene:
    """Return `scene` with vectors for its new slot `number`, and for the slots of `previous` that lost pixels to it."""
    row, placed = scene.numbers.index(number), {each for layer in scene.layers for each in layer.numbers}
    is_placed = number in placed
    # The image's own slots are grouped on the unedited image, so that they include what placed objects hide.
    layout, numbers = (scene.layout, scene.numbers) if is_placed else (scene.source_layout, scene.unmoved_numbers)
    members = _compute_members(scene, layout, numbers)  # (K, h, w)
    # A region that is smaller than a token still gets a whole one, or its neighbours would outweigh it.
    selected = members[row] / members[row].max().clamp(min=1e-12)
    members *= ((1 - selected) / (1 - members[row]).clamp(min=1e-6)).clamp(max=1)
    members[row] = selected
    if is_placed:  # `features` does not show placed objects
        _, slots, is_valid = encode_regions(model, _composite_layers(scene), members.flatten(1))
    else:
        slots, is_valid = compute_region_slots(model, scene.features, members, members.sum(0) > 0.5)
    donors = set(previous.layout[scene.layout == number].unique().tolist()).intersection(previous.numbers)
    is_changed = is_valid & torch.tensor([each == number or each in donors for each in scene.numbers])
    if scene.has_pose:
        slots[:, POSE_LAYER] = scene.slots[:, POSE_LAYER]
        if donors:
            slots[row, POSE_LAYER] = previous.slots[[previous.numbers.index(each) for each in donors], POSE_LAYER].max()
    return replace(scene, slots=torch.where(is_changed[:, None], slots, scene.slots))


def _composite_layers(scene: Scene) -> PixelContext:
    """Return the scene's image with its placed objects pasted in, without a hole."""
    image = scene.photo.copy() if scene.layers else scene.photo
    for layer in scene.layers:
        if box := intersect_boxes(layer.box, (0, 0, *image.size)):
            image.paste(rgba := layer.render_rgba(box), box, rgba.getchannel("A"))
    pixels = resize_to_grid(image, scene.grid, PIXELS_PER_TOKEN) / 255
    return PixelContext(pixels, torch.zeros_like(pixels[:1]))


def _compute_members(scene: Scene, layout: Tensor, numbers: Collection[int]) -> Tensor:
    """Return the fraction (K, h, w) of each token that each slot covers in `layout`; zero outside `numbers`."""
    return torch.stack(
        [compute_cell_coverage((layout == each) & (each in numbers), scene.grid) for each in scene.numbers]
    )


def _recompute_slots(
    model: SlotNetwork, scene: Scene, context: PixelContext, layout: Tensor, numbers: Collection[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Return tokens (h, w, C), slots (K, D) and which (K,) are new: those of `numbers` that are in `layout`."""
    features, slots, is_visible = encode_regions(model, context, _compute_members(scene, layout, numbers).flatten(1))
    return features, torch.where(is_visible[:, None], slots, scene.slots), is_visible
