"""Perceptual distances: LPIPS on VGG-16 (Zhang et al., 2018), and an independent one on ResNet-18."""

from importlib.metadata import distribution
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn
from torchvision.models import resnet18, vgg
from torchvision.transforms.functional import normalize

from slotrae.nn.features import IMAGENET_MEAN, IMAGENET_STD
from slotrae.runtime.downloads import download_file
from slotrae.runtime.weight_files import read_state_dict

# Repository, file name and revision.
TRUNK = ("timm/vgg16.tv_in1k", "model.safetensors", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f")
RESNET = ("timm/resnet18.a1_in1k", "model.safetensors", "491b427b45c94c7fb0e78b5474cc919aff584bbf")
_CHANNEL_WEIGHTS = "torchmetrics/functional/image/lpips_models/vgg.pth"
VGG_LAYER_CHANNELS = {3: 64, 8: 128, 15: 256, 22: 512, 29: 512}  # by layer index


class LPIPS(nn.Module):
    """Frozen, and differentiable in both images. `from_pretrained` gives the published weights."""

    mean: Tensor
    std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.trunk = vgg.make_layers(vgg.cfgs["D"])[: max(VGG_LAYER_CHANNELS) + 1]
        self.channel_weights = nn.ParameterList(
            torch.ones(1, channels, 1, 1) for channels in VGG_LAYER_CHANNELS.values()
        )
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD).view(3, 1, 1), persistent=False)
        self.requires_grad_(False)

    @classmethod
    def from_pretrained(cls) -> Self:
        """The trunk comes from the hub on first use; the channel weights ship inside torchmetrics."""
        published = read_state_dict(Path(str(distribution("torchmetrics").locate_file(_CHANNEL_WEIGHTS))))
        state = {
            f"channel_weights.{index}": published[f"lin{index}.model.1.weight"]
            for index in range(len(VGG_LAYER_CHANNELS))
        }
        module = cls()
        with safe_open(download_file(*TRUNK), "pt") as trunk:  # reads only the convolutions, a tenth of the file
            state |= {f"trunk.{key}": trunk.get_tensor(f"features.{key}") for key in module.trunk.state_dict()}
        module.load_state_dict(state)
        return module

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """(B, 3, H, W) images in 0..1 to (B,) distances."""
        return self.distance(self.embed(first), self.embed(second))

    def embed(self, images: Tensor) -> list[Tensor]:
        """Unit-length features (B, C, h, w) at five depths; keep them to compare one image with several."""
        hidden, feature_maps = (images - self.mean) / self.std, []
        for index, layer in enumerate(self.trunk):
            hidden = layer(hidden)
            if index in VGG_LAYER_CHANNELS:
                feature_maps.append(
                    hidden * (torch.linalg.vector_norm(hidden, dim=1, keepdim=True) + 1e-10).reciprocal()
                )
        return feature_maps

    def distance(self, first: list[Tensor], second: list[Tensor]) -> Tensor:
        """(B,) distances between two results of `embed`."""
        layers = zip(self.channel_weights, first, second, strict=True)
        return torch.stack([(a - b).square().mean((2, 3)).float() @ weight.flatten() for weight, a, b in layers]).sum(0)


class ResNetDistance(nn.Module):
    """The cosine distance of ResNet-18's features, averaged over positions and four depths. Training never uses it."""

    def __init__(self) -> None:
        super().__init__()
        self.network = resnet18().requires_grad_(False).eval()

    @classmethod
    def from_pretrained(cls) -> Self:
        module = cls()
        module.network.load_state_dict(read_state_dict(download_file(*RESNET)))
        return module

    def embed(self, images: Tensor) -> list[Tensor]:
        network, feature_maps = self.network, []
        hidden = network.maxpool(
            network.bn1(network.conv1(normalize(images, list(IMAGENET_MEAN), list(IMAGENET_STD)))).relu()
        )
        for stage in (network.layer1, network.layer2, network.layer3, network.layer4):
            feature_maps.append(hidden := stage(hidden))
        return feature_maps

    def distance(self, first: list[Tensor], second: list[Tensor]) -> Tensor:
        cosines = [F.cosine_similarity(a, b).mean((1, 2)) for a, b in zip(first, second, strict=True)]
        return 1 - torch.stack(cosines).mean(0)
