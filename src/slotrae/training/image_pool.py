"""Training images held on the device with the model's own segmentation, so that a step waits for no decoding."""

from collections.abc import Sequence
from functools import partial
from itertools import batched

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor
from tqdm import tqdm

from slotrae.data.augmentation import AugmentedViews
from slotrae.data.images.reader import to_tensor
from slotrae.model import SlotRAE
from slotrae.nn.pixel_decoder import PIXELS_PER_TOKEN, resize_for_backbone
from slotrae.runtime import devices, thread_pools
from slotrae.training.random_state import StepRandomState

LABEL_STRIDE = 8  # pixels a side for each stored label
_MIN_CROP_SCALE = 0.8


class ImagePool:
    """All images have one landscape shape; a portrait one is stored transposed, and is upright again in a crop."""

    def __init__(self, model: SlotRAE, views: AugmentedViews, indices: Sequence[int]) -> None:
        self.size, self.slot_count = len(indices), 1
        self.height, self.width = views.side * PIXELS_PER_TOKEN, views.side * 5 // 4 * PIXELS_PER_TOKEN
        allocate = partial(torch.zeros, len(indices), dtype=torch.uint8, device=model.device)
        self.pixels = allocate(3, self.height, self.width)
        self.labels = allocate(1, self.height // LABEL_STRIDE, self.width // LABEL_STRIDE)
        self.is_portrait = allocate(1, 1, 1).bool()
        images = thread_pools.map_prefetched(lambda index: self._fit(views.load_image(index)), indices)
        progress = tqdm(images, "segmenting images", len(indices), leave=False, delay=1)
        for chunk in batched(enumerate(progress), 2 * devices.get_inference_batch_size(model.device), strict=False):
            for shape in {pixels.shape for _, pixels in chunk}:
                rows, stack = zip(*((row, pixels) for row, pixels in chunk if pixels.shape == shape), strict=True)
                self._store(model, list(rows), devices.to_device(torch.stack(stack), model.device))

    def sample_crops(self, rng: StepRandomState) -> tuple[Tensor, Tensor]:
        """Random square crops, some mirrored: pixels (B, 3, S, S) in 0..1, and labels (B, 1, S / 8, S / 8)."""
        rows = (rng.uniform() * self.size).long().clamp(max=self.size - 1)
        # Half of the crops copy whole pixels, since resampling would teach the decoder a softer texture.
        scale = (_MIN_CROP_SCALE + 2 * (1 - _MIN_CROP_SCALE) * rng.uniform(1)).clamp(max=1)  # (B, 1)
        left, top = ((rng.uniform(1) * (side - scale * self.height)).round() for side in (self.width, self.height))
        is_mirrored = rng.uniform(1, 1, 1) < 0.5

        def crop(maps: Tensor, mode: str) -> Tensor:
            side = maps.shape[2]
            offsets = (torch.arange(side, device=maps.device) + 0.5) * (self.height / side) * scale  # (B, side)
            x, y = 2 * (left + offsets) / self.width - 1, 2 * (top + offsets) / self.height - 1
            points = torch.stack(torch.broadcast_tensors(x[:, None], y[..., None]), -1)
            crops = F.grid_sample(maps[rows].float(), points, mode, "border", align_corners=False)
            crops = torch.where(self.is_portrait[rows], crops.mT, crops)
            return torch.where(is_mirrored, crops.flip(-1), crops)

        return (crop(self.pixels, "bicubic") / 255).clamp(0, 1), crop(self.labels, "nearest").long()

    def _fit(self, image: Image.Image) -> Tensor:
        size = (self.width, self.height) if image.width >= image.height else (self.height, self.width)
        return to_tensor(ImageOps.fit(image, size))

    def _store(self, model: SlotRAE, rows: list[int], pixels: Tensor) -> None:
        """Segment upright images (B, 3, H, W) of bytes, as `encode` does, and keep them in `rows`."""
        cell, zoom = model.features.backbone.patch_size, model.config.slots.zoom
        # These shapes occur nowhere else, so compiling for them would not pay.
        with torch.no_grad(), devices.autocast(model.device), torch.compiler.set_stance("force_eager"):
            zoomed = resize_for_backbone(pixels / 255, zoom * cell) if zoom > 1 else None
            masks = model(resize_for_backbone(pixels / 255, cell), zoomed=zoomed)[2]  # (B, K, h, w)
        self.slot_count = masks.shape[1]
        label_shape = [side // LABEL_STRIDE for side in pixels.shape[2:]]
        labels = F.interpolate(masks.float(), label_shape, mode="bilinear").argmax(1, keepdim=True).byte()
        is_portrait = pixels.shape[2] > pixels.shape[3]
        self.pixels[rows], self.labels[rows] = (pixels.mT, labels.mT) if is_portrait else (pixels, labels)
        self.is_portrait[rows] = is_portrait
