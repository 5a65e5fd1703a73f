"""The feature space: pixels to raw features, and raw features to standardised tokens and back."""

import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from slotrae.config import FeatureRecipe
from slotrae.data.types import Grid
from slotrae.errors import SettingsError
from slotrae.nn.backbone import Backbone, CustomBackbone, load_backbone
from slotrae.nn.custom import BackboneProtocol
from slotrae.runtime.downloads import AccessOptions

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# Colour is a few channels among hundreds. This scale gives it the weight of the backbone's leading components.
COLOUR_SCALE = 12.0


class FeatureSpace(nn.Module):
    """A token is the backbone's channels, each standardised, followed by the recipe's colour channels.

    Args:
        recipe: The backbone and the colour channels.
        access: Options for downloading the backbone, such as `token`.
        backbone: A custom backbone, instead of the one that `recipe` names.

    Attributes:
        width: The channels C of a token.

    Raises:
        ModelError: The backbone cannot be loaded.
        SettingsError: `recipe` leaves a token no channels.
    """

    mean: Tensor
    std: Tensor
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self, recipe: FeatureRecipe, access: AccessOptions | None = None, backbone: BackboneProtocol | None = None
    ) -> None:
        super().__init__()
        self.recipe = recipe
        self.access = access
        self.backbone = self._load_recipe_backbone() if backbone is None else CustomBackbone(backbone)
        colour_width = 3 * recipe.colour_cells**2
        self.width = self.backbone.width + colour_width
        if not self.width:
            raise SettingsError("features.backbone=none leaves no channels; set features.colour_cells above 0")
        self.register_buffer("mean", F.pad(torch.zeros(self.backbone.width), (0, colour_width), value=0.5))
        self.register_buffer("std", F.pad(torch.ones(self.backbone.width), (0, colour_width), value=1 / COLOUR_SCALE))
        self.register_buffer("pixel_mean", torch.tensor(IMAGENET_MEAN)[:, None, None], persistent=False)
        self.register_buffer("pixel_std", torch.tensor(IMAGENET_STD)[:, None, None], persistent=False)

    def load_backbone(self) -> Backbone:
        """Return a new instance of the backbone, without the rounding and packing that a model applies to its own."""
        return (
            copy.deepcopy(self.backbone) if isinstance(self.backbone, CustomBackbone) else self._load_recipe_backbone()
        )

    def extract(self, pixels: Tensor) -> Tensor:
        """Compute raw features.

        Args:
            pixels: (B, 3, H, W) in 0..1, where H and W are multiples of the backbone's `patch_size`.

        Returns:
            Raw features (B, N, C).

        Raises:
            SettingsError: `pixels` has another shape.
        """
        patch, shape = self.backbone.patch_size, tuple(pixels.shape)
        if len(shape) != 4 or shape[1] != 3 or any(side % patch or not side for side in shape[2:]):
            raise SettingsError(
                f"pixels has shape {shape}; expected (B, 3, H, W) with H and W multiples of {patch}. "
                "Resize it, or call SlotRAE.extract_tokens, which takes any size"
            )
        features = self.backbone((pixels - self.pixel_mean) / self.pixel_std)
        if not (cells := self.recipe.colour_cells):
            return features
        rows, columns = (side // patch for side in pixels.shape[-2:])
        colours = F.adaptive_avg_pool2d(pixels, (rows * cells, columns * cells))
        return torch.cat([features, F.pixel_unshuffle(colours, cells).flatten(2).mT], -1)

    def mask_pixels(self, pixels: Tensor, hole: Tensor) -> Tensor:
        """Return `pixels` (B, 3, H, W) with the backbone's neutral colour wherever `hole` (B, 1, H, W) is above 0."""
        return torch.where(hole > 0, self.pixel_mean, pixels)

    def standardise(self, raw: Tensor) -> Tensor:
        """Map `raw` features (..., C) to tokens (..., C), with the statistics from `fit`."""
        return (raw.float() - self.mean) / self.std

    def restore(self, tokens: Tensor) -> Tensor:
        """Map `tokens` (..., C) back to raw features (..., C)."""
        return tokens * self.std + self.mean

    def get_semantic_channels(self, tokens: Tensor) -> Tensor:
        """Return the backbone's channels of `tokens` (..., C) or, without a backbone, the colour channels."""
        return tokens[..., : self.backbone.width or None]

    def get_thumbnail(self, tokens: Tensor, grid: Grid) -> Tensor:
        """Return the thumbnail (B, 3, h * cells, w * cells) in 0..1 that `tokens` (B, N, C) on `grid` (h, w) carry."""
        return extract_thumbnail(rearrange(tokens, "b (h w) c -> b h w c", h=grid[0]), self.recipe.colour_cells)

    def fit(self, raw: Tensor) -> None:
        """Set the channel statistics from a sample (B, N, C) of `raw` features."""
        if width := self.backbone.width:
            std, mean = torch.std_mean(raw[..., :width].float(), (0, 1))
            self.mean[:width], self.std[:width] = mean, std.clamp(min=1e-2)

    def _load_recipe_backbone(self) -> Backbone:
        recipe = self.recipe
        return load_backbone(recipe.backbone, recipe.layers, recipe.backbone_digest, self.access, recipe.version)


def resize_pixels(pixels: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `pixels` (B, 3, H, W) to `size` (height, width), differentiably."""
    if tuple(size) == pixels.shape[2:]:
        return pixels
    return F.interpolate(pixels, tuple(size), mode="bicubic", antialias=True)


def extract_thumbnail(tokens: Tensor, cells: int) -> Tensor:
    """Return the colour channels of `tokens` (B, h, w, C) as an image (B, 3, h * cells, w * cells)."""
    return F.pixel_shuffle(tokens[..., -3 * cells**2 :].permute(0, 3, 1, 2), cells) / COLOUR_SCALE + 0.5
