"""From a scene to an image at its source's size: which tokens are generated, and how they are blended in."""

from dataclasses import dataclass
from functools import partial

import torch
from PIL import Image
from torch import Tensor

from slotrae import inference
from slotrae.data.images.raster import extract_region, split_into_strips
from slotrae.data.images.reader import resize_to_grid, to_image
from slotrae.data.types import Box
from slotrae.editing.blending import compute_fade_opacity, dilate_mask, match_colour, resize_maps
from slotrae.editing.hole_margin import grow_mask
from slotrae.editing.inpainting import Fill, HolePrediction, find_similar_tokens, inpaint_hole
from slotrae.editing.regrouping import mask_scene, migrate_scene
from slotrae.inference import PixelContext
from slotrae.network import SlotNetwork
from slotrae.nn.pixel_decoder import PIXELS_PER_TOKEN
from slotrae.scene import Scene
from slotrae.segmentation.geometry import (
    compute_bounding_box,
    compute_patch_distance,
    get_size,
    isin,
    resize_and_crop,
    scale_box,
)

# Distances in patches from the outline, at which the fade starts and ends. A hole's outline is that of
# `grow_mask`, and its margin holds the object's blurred edge. Around an added object the image is intact.
HOLE_FADE = (0.1, 0.16)
OBJECT_FADE = (0.15, 0.6)
_MIN_MARGIN = 2  # cells of the layout, since a small image's `HOLE_FADE` is less than a pixel


@dataclass(frozen=True)
class _RenderPlan:
    """The regions that a local render generates."""

    holes: Tensor  # opacity over the layout, of the fill where a slot was removed or moved
    objects: Tensor  # opacity of the objects that are generated from their slots
    context: PixelContext  # the image with both masked


def render_scenes(
    model: SlotNetwork, scenes: list[Scene], steps: int | None, seed: int, local: bool | None
) -> list[Image.Image]:
    scenes = [migrate_scene(model, scene) for scene in scenes]
    plans = [_plan_render(scene) if (scene.edited if local is None else local) else None for scene in scenes]
    contexts = [plan.context if plan else None for plan in plans]
    inputs = [
        mask_scene(model, _remove_pasted_slots(scene), context) if context and context.hole.any() else scene
        for scene, context in zip(scenes, contexts, strict=True)
    ]
    inputs = [scene if plan else _mask_vacated_regions(model, scene) for scene, plan in zip(inputs, plans, strict=True)]
    tokens = inference.generate_scene_tokens(
        model, inputs, steps, seed, [context.free_tokens if context else None for context in contexts]
    )
    decoded = inference.decode_token_grids(model, tokens, seed, contexts)
    return [
        _blend_into_image(scene, _prepare_fills(scene, plan, grid, pixels, seed))
        if plan
        else to_image(pixels).resize(scene.photo.size)
        for scene, plan, grid, pixels in zip(scenes, plans, tokens, decoded, strict=True)
    ]


def _mask_vacated_regions(model: SlotNetwork, scene: Scene) -> Scene:
    """Prepare a whole-image render. The slots that a selection was cut from would generate it again."""
    if not any(region.is_vacated for region in scene.regions):
        return scene
    return mask_scene(model, scene, _plan_render(scene).context)


def _remove_pasted_slots(scene: Scene) -> Scene:
    """Remove the slots that keep their own pixels, whose generated version would show around them as a halo."""
    pasted = [number for layer in scene.layers if layer.own_pixels for number in layer.numbers]
    return scene.remove(pasted) if 0 < len(pasted) < len(scene) else scene


def compute_opacities(scene: Scene) -> tuple[Tensor, Tensor]:
    """Return the opacity over the layout of the fill in holes, and of the objects generated from their slots."""
    generated = isin(
        scene.layout, [number for layer in scene.layers if not layer.own_pixels for number in layer.numbers]
    )
    vacated = grow_mask(scene.photo, scene.vacated_mask, scene.grid)
    holes = compute_fade_opacity(compute_patch_distance(vacated, scene.grid, scene.photo.size), *HOLE_FADE)
    holes[dilate_mask(vacated, _MIN_MARGIN)] = 1
    objects = compute_fade_opacity(compute_patch_distance(generated, scene.grid, scene.photo.size), *OBJECT_FADE)
    return holes, objects


def _plan_render(scene: Scene) -> _RenderPlan:
    holes, objects = compute_opacities(scene)
    pixels = resize_to_grid(scene.photo, scene.grid, PIXELS_PER_TOKEN) / 255
    masked = resize_maps(torch.maximum(holes, objects), pixels.shape[1:]) > 0
    return _RenderPlan(holes, objects, PixelContext(pixels, masked[None].float()))


def _prepare_fills(
    scene: Scene, plan: _RenderPlan, tokens: Tensor, pixels: Tensor, seed: int
) -> list[tuple[Fill, Tensor]]:
    """Return the fills of the holes and of the generated objects, each with its opacity over the layout."""
    fills: list[tuple[Fill, Tensor]] = []
    if plan.holes.any():
        excluded = find_similar_tokens(scene.features, tokens, scene.vacated_mask)
        prediction = HolePrediction(tokens, excluded, pixels)
        fills.append((inpaint_hole(scene.photo, plan.holes > 0, prediction, seed), plan.holes))
    if plan.objects.any():
        matched = match_colour(pixels, plan.context.pixels, 1 - plan.context.hole[0])
        matched = matched.lerp(pixels, resize_maps(plan.objects, pixels.shape[1:]))  # an object keeps its own colours
        fills.append((partial(resize_and_crop, to_image(matched), scene.photo.size), plan.objects))
    return fills


def _blend_into_image(scene: Scene, fills: list[tuple[Fill, Tensor]]) -> Image.Image:
    """Composite at full resolution, in strips, and only inside the bounding box of the edits."""
    image, region = scene.photo, scene.edited_layout
    result = image.copy()
    if not region.any():
        return result
    for window in split_into_strips(scale_box(compute_bounding_box(region), get_size(region), image.size)):
        canvas = extract_region(image, window)
        for fill, opacity in fills:
            canvas.paste(fill(window), mask=_crop_opacity(opacity, scene, window))
        background = canvas.copy()
        for layer in scene.layers:
            rgba = layer.render_rgba(window)
            canvas.paste(rgba if layer.own_pixels else background, mask=rgba.getchannel("A"))
        result.paste(canvas, window, Image.fromarray(scene.crop_edited_region(window).numpy()))
    return result


def _crop_opacity(opacity: Tensor, scene: Scene, window: Box) -> Image.Image:
    mask = Image.fromarray(opacity.mul(255).byte().numpy())
    return resize_and_crop(mask, scene.photo.size, window, Image.Resampling.BILINEAR)
