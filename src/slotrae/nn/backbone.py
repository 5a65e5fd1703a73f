"""Frozen networks that turn pixels into patch features."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from slotrae.errors import ModelError, SettingsError, summarize_error
from slotrae.nn.custom import CUSTOM
from slotrae.nn.dinov2 import Dinov2
from slotrae.nn.layers import compute_attention
from slotrae.runtime.downloads import AccessOptions, download_file
from slotrae.runtime.files import compute_file_digest
from slotrae.runtime.packed_layers import Int8Linear
from slotrae.runtime.weight_files import read_state_dict

_SIZES = ("small", "base", "large")
BACKBONES = {
    **{f"dinov2-{size}": f"vit_{size}_patch14_dinov2.lvd142m" for size in _SIZES},
    **{f"dinov2-{size}-registers": f"vit_{size}_patch14_reg4_dinov2.lvd142m" for size in _SIZES},
    **{f"dinov3-{size}": f"vit_{size}_patch16_dinov3.lvd1689m" for size in _SIZES},
}
REVISIONS = {"dinov2-small-registers": "c04b5193082a8d5b0c4856c7937384a48136c5de"}


class Backbone(nn.Module):
    """Maps ImageNet-normalised pixels (B, 3, H, W) to features (B, N, `width`), as `BackboneProtocol` describes.

    Attributes:
        patch_size: The side in pixels of the square that one feature vector describes.
        width: The channels of a feature vector.
    """

    patch_size: int
    width: int

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode: dropout, or DINOv3's position jitter, would change the training target."""
        return super().train(False)


class CustomBackbone(Backbone):
    """Freezes a user's module, and checks the shape of its output."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network.requires_grad_(False).eval()
        self.patch_size, self.width = network.patch_size, network.width

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.network(pixels)
        expected = (len(pixels), pixels.shape[2] * pixels.shape[3] // self.patch_size**2, self.width)
        actual = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        if actual != expected:
            raise SettingsError(
                f"backbone returned {actual} for pixels of shape {tuple(pixels.shape)}; expected a tensor of shape "
                f"{expected}, one vector for each patch and no class token"
            )
        return features


class _CpuAttention(TorchFunctionMode):
    """Routes the network's attention, which is never masked here, through `compute_attention`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return compute_attention(*args) if func is F.scaled_dot_product_attention else func(*args, **(kwargs or {}))


class CachedRope(nn.Module):
    """DINOv3's rotary table, cached for each grid. timm builds it on the CPU, which no CUDA graph can record."""

    def __init__(self, rope: Any) -> None:
        super().__init__()
        self.rope = rope
        self.tables: dict[tuple[Any, ...], Tensor] = {}

    def get_embed(self, shape: tuple[int, int]) -> Tensor:
        if (key := (*shape, self.rope.periods.device, self.rope.periods.dtype)) not in self.tables:
            with torch.inference_mode(False):  # a later caller may need gradients
                self.tables[key] = self.rope.get_embed(shape)
        return self.tables[key]


class Dino(Backbone):
    """`version` 2 matches Meta's DINOv3 and RAEv2's layer sum. Models that were trained on version 1 keep it."""

    def __init__(self, network: Any, layers: int = 1, version: int = 1) -> None:
        super().__init__()
        if layers > len(network.blocks):
            raise ModelError(
                f"features.layers={layers} is invalid; expected at most the backbone's {len(network.blocks)}"
            )
        self.network = network.requires_grad_(False).eval()
        self.layers = layers
        self.patch_size = network.patch_embed.patch_size[0]
        self.width = network.embed_dim
        self.adds_spatial_mean = version > 1 and layers > 1
        if (periods := getattr(getattr(network, "rope", None), "periods", None)) is not None:
            if version > 1:
                periods.copy_(periods.bfloat16())  # Meta's checkpoints store them rounded, and timm recomputes them
            network.rope = CachedRope(network.rope).eval()

    def forward(self, pixels: Tensor) -> Tensor:
        layer = self.network.blocks[0].attn.proj  # `optimize_backbone` has set its precision
        is_bfloat16 = layer.weight.dtype == torch.bfloat16
        options: dict[str, Any] = {"output_fmt": "NLC", "intermediates_only": True}
        if isinstance(self.network, Dinov2):
            is_reduced = is_bfloat16 or isinstance(layer, Int8Linear)
            options = {"approximate": is_reduced and pixels.is_cpu and not pixels.requires_grad}
        attention = _CpuAttention() if is_bfloat16 and pixels.is_cpu else nullcontext()
        with torch.autocast(pixels.device.type, torch.bfloat16, enabled=is_bfloat16), attention:
            maps = self.network.forward_intermediates(pixels, self.layers, **options)
        # The final norm without its scale and shift, which is what the published pixel decoders take.
        normalised = [F.layer_norm(tokens.float(), (self.width,), eps=self.network.norm.eps) for tokens in maps]
        features = torch.stack(normalised).mean(0)
        return features + normalised[-1].mean(1, keepdim=True) if self.adds_spatial_mean else features


class FourierColourBackbone(Backbone):
    """The `tiny` backbone: Fourier features of each patch's mean colour. It has no weights to download."""

    patch_size = 8
    width = 24

    def forward(self, pixels: Tensor) -> Tensor:
        colours = F.avg_pool2d(pixels, self.patch_size).flatten(2).mT  # (B, N, 3)
        angles = torch.cat([colours * frequency for frequency in (0.25, 0.5, 1.0, 2.0)], -1)
        return torch.cat([angles.sin(), angles.cos()], -1)


class NoBackbone(Backbone):
    """Leaves tokens with their colour channels alone, for Slot Attention on pixels."""

    patch_size = 4
    width = 0

    def forward(self, pixels: Tensor) -> Tensor:
        return F.avg_pool2d(pixels, self.patch_size).flatten(2).mT[..., :0]


def is_local_backbone(name: str) -> bool:
    return name not in (*BACKBONES, "tiny", "none", CUSTOM) and (Path(name) / "model.safetensors").is_file()


def compute_weights_digest(directory: Path) -> str:
    if (digest := compute_file_digest(path := directory / "model.safetensors")) is None:
        raise ModelError(f"cannot read {path}; check its permissions")
    return digest[:16]


def load_backbone(
    name: str, layers: int = 1, digest: str = "", access: AccessOptions | None = None, version: int = 1
) -> Backbone:
    """Load a frozen backbone, and download its weights if necessary.

    Args:
        name: A key of `BACKBONES`, "tiny", "none", or a directory with timm's `config.json` and `model.safetensors`.
        layers: How many of the last blocks are averaged.
        digest: The expected digest of the weights in a directory; empty to skip the check.
        access: Options for the download, such as `token`.
        version: As `FeatureRecipe.version`.

    Returns:
        The backbone, in float32 on the CPU.

    Raises:
        ModelError: `name` is unknown, or its weights cannot be loaded or differ from `digest`.
    """
    if name in ("tiny", "none"):
        return FourierColourBackbone() if name == "tiny" else NoBackbone()
    options: dict[str, Any]
    if name in BACKBONES:
        path = download_file(f"timm/{BACKBONES[name]}", "model.safetensors", REVISIONS.get(name), **(access or {}))
        source, options = BACKBONES[name], {"pretrained_cfg_overlay": {"file": str(path)}}
        advice = f"delete {path.resolve()}, so that it is downloaded again"
        if name.startswith("dinov2"):
            try:
                return Dino(Dinov2.from_state_dict(read_state_dict(path)), layers, version)
            except (KeyError, ValueError, RuntimeError) as error:
                raise ModelError(f"cannot load the backbone {name} ({summarize_error(error)}); {advice}") from error
    elif is_local_backbone(name):
        if digest and compute_weights_digest(Path(name)) != digest:
            raise ModelError(
                f"the weights in {name} are not those that this model was trained on; expected digest {digest}"
            )
        source, options = f"local-dir:{name}", {}
        advice = "give a directory in timm's format, as `hf download timm/NAME --local-dir DIRECTORY` writes it"
    else:
        raise ModelError(
            f"the backbone {name!r} is neither a directory with a timm Vision Transformer's model.safetensors "
            f"nor one of {', '.join(BACKBONES)}"
        )
    import timm  # takes seconds, which the other backbones need not pay

    network: Any = None
    try:
        # Nothing is ever padded, but without that option timm checks the size in a way that compiles anew for each.
        network = timm.create_model(source, pretrained=True, dynamic_img_size=True, dynamic_img_pad=True, **options)
    except Exception as error:  # timm's errors share no base class
        if "dynamic_img" not in str(error):  # other architectures reject those options
            raise ModelError(f"cannot load the backbone {name} ({summarize_error(error)}); {advice}") from error
    if not getattr(network, "dynamic_img_size", False):
        raise ModelError(
            f"the backbone in {name} is not a Vision Transformer with a variable input size; use one such as DINOv2"
        )
    return Dino(network, layers, version)
