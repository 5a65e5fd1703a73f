"""Batched calls of a `SlotNetwork` without gradients. Inputs may differ in size; results are float32, on the CPU."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from slotrae.data.images.raster import SourceImage
from slotrae.data.images.reader import ImageSource, compute_grid, read_image_with_source, resize_to_grid
from slotrae.errors import ModelError, SettingsError
from slotrae.network import Encoding, SlotNetwork
from slotrae.nn.pixel_decoder import PIXELS_PER_TOKEN, resize_for_backbone
from slotrae.nn.published_decoder import PublishedDecoder
from slotrae.runtime import devices, thread_pools
from slotrae.runtime.batching import map_batched, stack_on_device
from slotrae.scene import Scene
from slotrae.segmentation.instances import InstanceFinder

_SLOT_COUNT_MULTIPLE = 8  # scenes are padded to it, so that different slot counts share a batch and a CUDA graph


class PixelContext(NamedTuple):
    """An image at the pixel decoder's resolution, and the part of it that no network may read."""

    pixels: Tensor  # (3, H, W) in 0..1
    hole: Tensor  # (1, H, W) of ones and zeros

    @property
    def free_tokens(self) -> Tensor:
        """(h, w) booleans: the tokens that the hole touches."""
        return F.max_pool2d(self.hole, PIXELS_PER_TOKEN)[0] > 0


class _LoadedImage(NamedTuple):
    image: Image.Image
    source: SourceImage
    inputs: list[Tensor]  # (3, H, W) bytes at the backbone's resolution and, for a second pass, zoomed


BatchEncoder = Callable[[Tensor, Tensor | None], tuple[Encoding, Tensor | None]]
"""Maps pixels (B, 3, H, W), and those of the second pass if there is one, to their encoding and its zoomed tokens."""


def create_batch_encoder(network: SlotNetwork, slots: int | None, seed: int, masks_only: bool) -> BatchEncoder:
    """The arguments are those of `SlotRAE.encode`."""

    def encode_pixels(pixels: Tensor, zoomed: Tensor | None) -> tuple[Encoding, Tensor | None]:
        zoomed_tokens = None if zoomed is None else network.extract_tokens(zoomed)
        if zoomed_tokens is None or not masks_only:
            return network(pixels, slots, seed, zoomed_tokens=zoomed_tokens), zoomed_tokens
        tokens = F.avg_pool2d(zoomed_tokens.movedim(3, 1).float(), network.config.slots.zoom).movedim(1, 3)
        return Encoding(tokens, *network.group_tokens(tokens, slots, seed, zoomed_tokens)), zoomed_tokens

    return encode_pixels


def encode_images(
    network: SlotNetwork, encoder: BatchEncoder, sources: Iterable[ImageSource], fast: bool
) -> list[Scene]:
    """Return a scene for each source."""
    config, model_id, patch_size = network.config, network.model_id, network.features.backbone.patch_size
    zooms = sorted({1, 1 if fast else config.slots.zoom})

    def load_image(source: ImageSource) -> _LoadedImage:
        image, source_image = read_image_with_source(source)
        grid = compute_grid(image.width / image.height, config.features.grid)
        return _LoadedImage(image, source_image, [resize_to_grid(image, grid, zoom * patch_size) for zoom in zooms])

    def encode_batch(batch: list[_LoadedImage]) -> list[Scene]:
        resolutions = zip(*(item.inputs for item in batch), strict=True)
        pixels, *zoomed = (stack_on_device(inputs, network.device) / 255 for inputs in resolutions)
        encoding, zoomed_tokens = encoder(pixels, zoomed[0] if zoomed else None)
        tokens, slots, masks = (tensor.float().cpu() for tensor in encoding[:3])
        zoomed_rows = [None] * len(batch) if zoomed_tokens is None else zoomed_tokens.half().cpu()
        if not slots.isfinite().all():
            raise ModelError(
                f"slot vectors contain NaN or infinity; the model's weights are corrupt, or overflow {network.dtype}"
            )
        scenes = []
        for row, (item, count) in enumerate(zip(batch, encoding.valid.sum(1).tolist(), strict=True)):
            fields = (tokens[row], slots[row, :count], masks[row, :count], tuple(range(count)), count)
            scene = Scene(item.image, *fields, model_id, config.slots.glimpse > 0, source=item.source)
            scenes.append(replace(scene, zoomed_features=zoomed_rows[row]))
        return scenes

    images = list(thread_pools.map_prefetched(load_image, sources))
    return map_batched(encode_batch, images, lambda item: item.inputs[0].shape, network.device, zooms[-1] ** 2)


def encode_regions(network: SlotNetwork, context: PixelContext, members: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Encode an image with its hole masked, into one slot for each region in `members` (K, N).

    Returns the tokens (h, w, C), the slots (K, D), and which of those (K,) have a token outside the hole.
    """
    pixels, hole = (stack_on_device([tensor], network.device) for tensor in context)
    with torch.no_grad(), devices.autocast(network.device), network.use_precision():
        masked = network.features.mask_pixels(pixels, hole)
        tokens = network.extract_tokens(resize_for_backbone(masked, network.features.backbone.patch_size))[0].float()
    slots, valid = compute_region_slots(network, tokens, members.unflatten(1, tokens.shape[:2]), ~context.free_tokens)
    return tokens.cpu(), slots, valid


def compute_region_slots(
    network: SlotNetwork, tokens: Tensor, members: Tensor, visible: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a slot (K, D) for each region in `members` (K, h, w), and which (K,) have a token in `visible` (h, w)."""
    with torch.no_grad(), devices.autocast(network.device):
        slots, _, valid = network.group_regions(tokens[None], members[None], visible[None])
    return slots[0].float().cpu(), valid[0].cpu()


def check_scene_type(scene: object) -> None:
    if not isinstance(scene, Scene):
        raise SettingsError(f"scene has type {type(scene).__name__}; expected one `Scene`, from `model.encode(image)`")


def check_model_id(network: SlotNetwork, scenes: Iterable[Scene]) -> None:
    if foreign_ids := {scene.model_id for scene in scenes} - {network.model_id}:
        raise SettingsError(
            f"the scene was encoded by another model (model_id={min(foreign_ids)}, expected {network.model_id}); "
            "encode the image with this one"
        )


def create_instance_finder(network: SlotNetwork, scene: Scene) -> InstanceFinder:
    """Return a finder for an unedited `scene`, on the finest tokens that it has."""
    check_scene_type(scene)
    check_model_id(network, [scene])
    if scene.edited:
        raise SettingsError(
            "scene.edited=True is invalid; expected an unedited scene: render it, and encode the result"
        )
    tokens = scene.features if scene.zoomed_features is None else scene.zoomed_features
    return InstanceFinder(network, scene.photo, tokens, scene.layout)


def generate_scene_tokens(
    network: SlotNetwork,
    scenes: Sequence[Scene],
    steps: int | None,
    seed: int,
    regions: Sequence[Tensor | None] | None = None,
) -> list[Tensor]:
    """Return tokens (h, w, C) from each scene's slots. Outside its entry (h, w) in `regions`, they are its own."""
    check_model_id(network, scenes)

    def generate_batch(batch: list[tuple[Scene, Tensor | None]]) -> list[Tensor]:
        grid, count, device = batch[0][0].grid, _get_padded_count(batch[0][0]), network.device
        slots = stack_on_device((F.pad(scene.slots, (0, 0, 0, count - len(scene))) for scene, _ in batch), device)
        valid = stack_on_device((torch.arange(count) < len(scene) for scene, _ in batch), device)
        known = free = None
        if batch_regions := [region for _, region in batch if region is not None]:
            known = stack_on_device((scene.features for scene, _ in batch), device)
            free = stack_on_device(batch_regions, device)
        return list(network.generate_tokens(slots, grid, valid, steps, seed, known=known, free=free).float().cpu())

    items = list(zip(scenes, regions or [None] * len(scenes), strict=True))
    return map_batched(
        generate_batch, items, lambda item: (item[0].grid, _get_padded_count(item[0]), item[1] is None), network.device
    )


def decode_token_grids(
    network: SlotNetwork, tokens: Sequence[Tensor], seed: int, contexts: Sequence[PixelContext | None] | None = None
) -> list[Tensor]:
    """Return pixels (3, 16 h, 16 w) in 0..1 from each (h, w, C) in `tokens`."""

    def decode_batch(batch: list[tuple[Tensor, PixelContext | None]]) -> list[Tensor]:
        grids, context = stack_on_device((grid for grid, _ in batch), network.device), None
        if given := [each for _, each in batch if each]:
            pixels, hole = (stack_on_device(field, network.device) for field in zip(*given, strict=True))
            context = pixels, hole
        return list(network.decode_tokens(grids, seed=seed, context=context).clamp(0, 1).float().cpu())

    if len(tokens) and isinstance(network.pixel_decoder, PublishedDecoder):
        network.pixel_decoder.load(network.device)  # once, instead of in each worker thread
    items = list(zip(tokens, contexts or [None] * len(tokens), strict=True))
    return map_batched(decode_batch, items, lambda item: (item[0].shape, item[1] is None), network.device)


def _get_padded_count(scene: Scene) -> int:
    return len(scene) + -len(scene) % _SLOT_COUNT_MULTIPLE
