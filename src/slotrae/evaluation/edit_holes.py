"""LPIPS of fills whose true content is known: discs of background, and the background behind pasted objects."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from slotrae.data.images.reader import to_tensor
from slotrae.data.types import Box
from slotrae.editing.rendering import HOLE_FADE, compute_opacities
from slotrae.evaluation.edit_baselines import fill_biharmonic, fill_grey, fill_shifted_copy
from slotrae.evaluation.edit_cases import Disc
from slotrae.evaluation.edit_pasted import PastedCase
from slotrae.nn.perceptual import LPIPS
from slotrae.runtime import devices
from slotrae.scene import Scene
from slotrae.segmentation.geometry import resize_labels

_DISC_CROP_SIDE = 160  # of the crop that is scored, which is about its own size in a COCO image
_DISC_CROP_RADII = 1.2  # half its side, in radii of the hole
_PASTED_CROP_SIDE = 224


class FillScorer:
    """Scores the model's fill and the baselines'. `remove_mask(scene, mask)` returns the scene without `mask`."""

    def __init__(
        self,
        encode: Callable[[Image.Image], Scene],
        remove_mask: Callable[[Scene, NDArray[np.bool_]], Scene],
        render: Callable[[Scene], Image.Image],
        lpips: LPIPS,
    ) -> None:
        self.encode, self.remove_mask, self.render, self.lpips = encode, remove_mask, render, lpips

    def score_disc(self, image: Image.Image, disc: Disc) -> dict[str, float]:
        """Return each method's LPIPS on the square around `disc`, which is masked before any method sees it."""
        x, y, radius = disc
        region = _draw_disc(image.size, x, y, radius)
        scene = self.encode(fill_grey(image, region))
        # Rendering widens what is removed, so the opaque part of a smaller disc's fill still covers `disc`.
        patch_side = min(side / tokens for side, tokens in zip(image.size[::-1], scene.grid, strict=True))
        edited = self.remove_mask(scene, _draw_disc(image.size, x, y, max(1, radius + 1 - HOLE_FADE[0] * patch_side)))
        extent = round(_DISC_CROP_RADII * radius)
        box = max(0, x - extent), max(0, y - extent), min(image.width, x + extent), min(image.height, y + extent)
        return self._score_fills(image, edited, region, box, _DISC_CROP_SIDE)

    def score_pasted(self, case: PastedCase) -> dict[str, float]:
        """Return each method's LPIPS on `case.box`. The baselines get the model's margin around the mask."""
        edited = self.remove_mask(self.encode(case.pasted), case.mask)
        region = resize_labels(compute_opacities(edited)[0] > 0.5, case.pasted.size).numpy()
        return self._score_fills(case.original, edited, region, case.box, _PASTED_CROP_SIDE)

    def _score_fills(
        self, original: Image.Image, edited: Scene, region: NDArray[np.bool_], box: Box, side: int
    ) -> dict[str, float]:
        masked = fill_grey(edited.photo, region)
        fills = {
            "model": self.render(edited),
            "grey_fill": masked,
            "cut_and_paste": fill_shifted_copy(masked, region),
            "biharmonic": fill_biharmonic(masked, region),
        }
        crops = [to_tensor(image.crop(box).resize((side, side))) for image in (original, *fills.values())]
        pixels = torch.stack(crops).to(self.lpips.mean.device) / 255
        with torch.no_grad():
            with devices.autocast(pixels.device):
                features = self.lpips.embed(pixels)
            features = [level.float() for level in features]
            distances = self.lpips.distance([level[1:] for level in features], [level[:1] for level in features])
        return dict(zip(fills, distances.tolist(), strict=True))


def _draw_disc(size: tuple[int, int], x: int, y: int, radius: float) -> NDArray[np.bool_]:
    rows, columns = np.ogrid[: size[1], : size[0]]
    return (columns - x) ** 2 + (rows - y) ** 2 <= radius**2
