"""The published RAE and RAEv2 pixel decoders: which features each takes, their network, and strict loading."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from slotrae.config import FeatureRecipe, PixelDecoderConfig
from slotrae.errors import ModelError
from slotrae.nn.backbone import is_local_backbone
from slotrae.nn.features import IMAGENET_MEAN, IMAGENET_STD
from slotrae.nn.layers import compute_attention
from slotrae.nn.pixel_decoder import PIXELS_PER_TOKEN
from slotrae.runtime import devices, packed_layers
from slotrae.runtime.downloads import AccessOptions, download_file
from slotrae.runtime.weight_files import read_state_dict

_GRID_SIDE = 16
_HEAD_COUNTS = {768: 12, 1024: 16, 1152: 16}  # by width, since the files do not store it


@dataclass(frozen=True)
class DecoderSpec:
    backbone: str
    location: str  # hub/repository:path
    normalised_output: bool  # RAE's are; RAEv2's are in 0..1. The files do not record which


PUBLISHED_DECODERS = {
    **{
        f"rae-dinov2-{size}": DecoderSpec(
            f"dinov2-{size}-registers",
            f"nyu-visionx/RAE-collections:decoders/dinov2/wReg_{size}/ViTXL_n08/model.pt",
            True,
        )
        for size in ("small", "base", "large")
    },
    **{
        f"raev2-{family}-{size}": DecoderSpec(
            f"{family}-{size}{variant}",
            f"nyu-visionx/RAEv2-models:stage1/imagenet/{family}{size[0]}-k1/decoder.pt",
            False,
        )
        for family, variant, sizes in (
            ("dinov2", "-registers", ("base", "large")),
            ("dinov3", "", ("small", "base", "large")),
        )
        for size in sizes
    },
}

_KEY_REPLACEMENTS = {
    r"^(module\.)?(decoder\.)?": "",
    r"^decoder_embed": "embed",
    r"^trainable_cls_token": "cls_token",
    r"^decoder_pos_embed": "positions",
    r"^decoder_layers": "blocks",
    r"^decoder_norm": "norm",
    r"^decoder_pred": "out",
    r"attention\.(attention\.query|to_q)": "query",
    r"attention\.(attention\.key|to_k)": "key",
    r"attention\.(attention\.value|to_v)": "value",
    r"attention\.(output\.dense|to_out\.0)": "mix",
    r"intermediate\.dense": "up",
    r"output\.dense": "down",
}


class ViTBlock(nn.Module):
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads = heads
        self.layernorm_before, self.layernorm_after = (nn.LayerNorm(width, eps=1e-12) for _ in range(2))
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.layernorm_before(x)
        q, k, v = (
            rearrange(layer(hidden), "b n (h d) -> b h n d", h=self.heads)
            for layer in (self.query, self.key, self.value)
        )
        x = x + self.mix(rearrange(compute_attention(q, k, v), "b h n d -> b n (h d)"))
        return x + self.down(F.gelu(self.up(self.layernorm_after(x))))


class ViTDecoder(nn.Module):
    """Raw features (B, 256, C) to (B, 3, 256, 256), in the output range that it was trained with."""

    positions: Tensor

    def __init__(self, token_width: int, width: int, depth: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.embed = nn.Linear(token_width, width)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.register_buffer("positions", torch.zeros(1, 1 + _GRID_SIDE**2, width))
        self.blocks = nn.Sequential(*(ViTBlock(width, heads, hidden) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, eps=1e-12)
        self.out = nn.Linear(width, 3 * PIXELS_PER_TOKEN**2)

    def forward(self, features: Tensor) -> Tensor:
        x = torch.cat([self.cls_token.expand(len(features), -1, -1), self.embed(features).float()], 1)
        patches = self.out(self.norm(self.blocks(x + self.positions)))[:, 1:].float()
        return rearrange(patches, "b (h w) (p q c) -> b c (h p) (w q)", h=_GRID_SIDE, p=PIXELS_PER_TOKEN, c=3)


class PublishedDecoder(nn.Module):
    """A published decoder with the interface of `PixelDecoder`. Its 1.7 GB of weights load on first use."""

    def __init__(
        self,
        config: PixelDecoderConfig,
        recipe: FeatureRecipe,
        width: int,
        restore: Callable[[Tensor], Tensor],
        access: AccessOptions | None = None,
    ) -> None:
        super().__init__()
        if config.published not in PUBLISHED_DECODERS:
            raise ModelError(
                f"there is no published decoder {config.published!r}; expected one of {', '.join(PUBLISHED_DECODERS)}"
            )
        self.spec = PUBLISHED_DECODERS[config.published]
        # A backbone from a directory has no name to check; `load` checks its width.
        if (recipe.backbone != self.spec.backbone and not is_local_backbone(recipe.backbone)) or recipe.layers != 1:
            raise ModelError(
                f"the decoder {config.published} takes the last layer of {self.spec.backbone}, and this model has "
                f"{recipe.layers} layer(s) of {recipe.backbone}; expected the decoder for that backbone, or none"
            )
        self.location = config.weights or self.spec.location
        self.width = width
        self.restore = restore
        self.access = access
        self.network: ViTDecoder | None = None

    def load(self, device: torch.device) -> ViTDecoder:
        if self.network is None:
            network = load_vit_decoder(self.location, self.access)
            if network.embed.in_features != self.width:
                raise ModelError(
                    f"the decoder in {self.location} takes {network.embed.in_features} channels and the backbone "
                    f"gives {self.width}; choose the decoder made for this backbone"
                )
            packed_layers.cast_to_compute_dtype(network, device)  # first, so that a GPU never holds it in float32
            self.network = network.to(device)
        return self.network

    def forward(self, tokens: Tensor) -> Tensor:
        """Standardised tokens (B, h, w, C) to pixels (B, 3, 16 h, 16 w), resampled through a 16 x 16 grid."""
        raw = self.restore(tokens)[..., : self.width].permute(0, 3, 1, 2)
        with devices.autocast(tokens.device):  # which its weights were converted for
            pixels = self.load(tokens.device)(
                F.interpolate(raw, (_GRID_SIDE, _GRID_SIDE), mode="bilinear").flatten(2).mT
            )
        if self.spec.normalised_output:
            std, mean = devices.to_device(torch.tensor([IMAGENET_STD, IMAGENET_MEAN]), pixels.device)[..., None, None]
            pixels = pixels * std + mean
        return F.interpolate(pixels, [side * PIXELS_PER_TOKEN for side in tokens.shape[1:3]], mode="bicubic")


def load_vit_decoder(location: str, access: AccessOptions | None = None) -> ViTDecoder:
    """Read a file or `hub/repository:path`, under the original key names or diffusers'. Every key must match."""
    state = read_state_dict(_resolve_weights_file(location, access or {}))
    try:
        for wrapper in ("model", "module", "state_dict"):
            state = state.get(wrapper, state)
        # A whole autoencoder's file also holds its encoder and statistics.
        state = {
            _rename_key(key): value.float() for key, value in state.items() if not re.match("encoder|_latents", key)
        }
        width, token_width = state["embed.weight"].shape
        depth = sum(key.endswith(".up.weight") for key in state)
        state = {"positions": _compute_position_embedding(width), "cls_token": torch.zeros(1, 1, width)} | state
        with torch.device("meta"):
            network = ViTDecoder(token_width, width, depth, _HEAD_COUNTS[width], len(state["blocks.0.up.weight"]))
        network.load_state_dict(state, assign=True)
    except (KeyError, AttributeError, RuntimeError, TypeError, ValueError) as error:
        detail = " ".join(str(error).split())[:160]
        raise ModelError(f"{location} is not a complete RAE decoder ({detail}); download it again") from error
    return network.requires_grad_(False).eval()


def _resolve_weights_file(location: str, access: AccessOptions) -> Path:
    repository, _, filename = location.partition(":")
    if Path(location).is_file():
        return Path(location)
    if not filename:
        raise ModelError(f"the decoder file {location} does not exist; check pixel_decoder.weights")
    try:
        return download_file(repository, filename, **access)
    except ModelError as error:
        raise ModelError(f"{error}. pixel_decoder.weights takes a local copy") from error


def _rename_key(key: str) -> str:
    for pattern, name in _KEY_REPLACEMENTS.items():
        key = re.sub(pattern, name, key, count=1)
    return key


def _compute_position_embedding(width: int) -> Tensor:
    frequencies = 10000 ** -(torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    index = torch.arange(_GRID_SIDE**2)[:, None]
    x, y = index % _GRID_SIDE * frequencies, index // _GRID_SIDE * frequencies
    return F.pad(torch.cat([x.sin(), x.cos(), y.sin(), y.cos()], 1), (0, 0, 1, 0)).float()[None]
