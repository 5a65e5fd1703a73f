"""The protocols for a user's own backbone and grouping module, and how a model's config records them."""

from dataclasses import replace
from typing import Any, Final, Protocol

from torch import Tensor, nn

from slotrae.config import ModelConfig
from slotrae.data.types import Grid
from slotrae.errors import ModelError, SettingsError
from slotrae.runtime.digests import compute_tensor_digest

CUSTOM: Final = "custom"  # the value of `features.backbone` or `slots.start` in a model with a custom module


class BackboneProtocol(Protocol):
    """A `torch.nn.Module` that computes patch features. The model freezes it, and never saves its weights.

    Attributes:
        patch_size: The side in pixels of the square that one feature vector describes.
        width: The channels of a feature vector.
    """

    patch_size: int
    width: int

    def forward(self, pixels: Tensor, /) -> Tensor:
        """Compute the features of a batch.

        Args:
            pixels: (B, 3, H, W), normalised with ImageNet's statistics. H and W are multiples of `patch_size`.

        Returns:
            Features (B, N, `width`), one for each patch, in row-major order and without class or register tokens.
        """


class GrouperProtocol(Protocol):
    """A `torch.nn.Module` that groups tokens into slots. It is trained and saved with the model."""

    def forward(self, tokens: Tensor, grid: Grid, valid: Tensor, /) -> tuple[Tensor, Tensor]:
        """Group the tokens of a batch.

        Args:
            tokens: (B, N, C), where C is the backbone's width plus 3 * `features.colour_cells` ** 2.
            grid: (h, w), where N = h * w.
            valid: (B, K) booleans. K is the slot count; False marks padding, whose mask must be 0.

        Returns:
            Slots (B, K, `slots.width`), and masks (B, K, N) that sum to 1 over the slots.
        """


def configure_custom_modules(
    config: ModelConfig, backbone: BackboneProtocol | None, grouper: GrouperProtocol | None
) -> ModelConfig:
    """Return `config` with the custom modules recorded, after checking them against those that it already records."""
    for name, module, is_recorded in (
        ("backbone", backbone, config.features.backbone == CUSTOM),
        ("grouper", grouper, config.slots.start == CUSTOM),
    ):
        if module is None and is_recorded:
            raise ModelError(
                f"this model has a custom {name}, but {name}=None; "
                f"load it in Python with SlotRAE.from_pretrained(source, {name}=module)"
            )
        if module is not None and not isinstance(module, nn.Module):
            raise SettingsError(f"{name}={module!r:.60} is invalid; expected an instance of torch.nn.Module")
    if backbone is not None:
        digest, recipe = _compute_backbone_digest(backbone), config.features
        if recipe.backbone == CUSTOM and recipe.backbone_digest not in ("", digest):
            raise ModelError(
                f"backbone={type(backbone).__name__} has the digest {digest}; expected {recipe.backbone_digest}, "
                "that of the weights, dtypes and sizes that this model was trained with"
            )
        config = replace(config, features=replace(recipe, backbone=CUSTOM, backbone_digest=digest, layers=1))
    if grouper is not None:
        if config.pixel_decoder.inpainting:
            raise SettingsError("pixel_decoder.inpainting=True is invalid with a custom grouper; expected False")
        if backbone is not None and _get_parameter_ids(backbone) & _get_parameter_ids(grouper):
            raise SettingsError("grouper shares parameters with backbone; expected none, as a backbone is never saved")
        config = replace(config, slots=replace(config.slots, start=CUSTOM, anchor=0.0, cues=0, split=0.0, zoom=1))
    return config


def _compute_backbone_digest(backbone: Any) -> str:
    sizes = {name: getattr(backbone, name, None) for name in ("patch_size", "width")}
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise SettingsError(f"backbone.{name}={size!r} is invalid; expected a positive integer")
    tensors = (value for value in backbone.state_dict().values() if isinstance(value, Tensor))
    return compute_tensor_digest(tensors, repr(sizes).encode())[:16]


def _get_parameter_ids(module: Any) -> set[int]:
    return set(map(id, module.parameters()))
