"""Metrics between images and their references, both (B, 3, H, W) in 0..1."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae.errors import ModelError
from slotrae.evaluation.inception import FeatureAccumulator, load_inception
from slotrae.nn.perceptual import LPIPS, ResNetDistance

IMAGE_METRICS = ("psnr", "ssim", "lpips", "resnet", "fid")
_REFERENCES = "references"


def compute_psnr(images: Tensor, references: Tensor) -> Tensor:
    """Return (B,) values. Averaging the error over images first would give a lower score."""
    return -10 * (images - references).square().mean((1, 2, 3)).clamp_min(1e-10).log10()


def compute_ssim(images: Tensor, references: Tensor) -> Tensor:
    """Return (B,) values, with an 11x11 Gaussian window of sigma 1.5, borders included."""
    from torchmetrics.functional.image import structural_similarity_index_measure  # slow to import

    return torch.as_tensor(structural_similarity_index_measure(images, references, data_range=1.0, reduction="none"))


def create_thumbnail_baseline(references: Tensor, side: int) -> Tensor:
    """Downsample to `side` x `side` and upsample again: a lower bound for any reconstruction."""
    return F.interpolate(F.adaptive_avg_pool2d(references, side), references.shape[-2:], mode="bilinear")


class ImageScorer:
    """Scores several versions of each reference. A metric whose network cannot be loaded is skipped with a warning."""

    def __init__(self, metrics: Sequence[str], device: torch.device, warn: Callable[[str], None]) -> None:
        self._device = device
        self._direct = {
            name: metric for name, metric in (("psnr", compute_psnr), ("ssim", compute_ssim)) if name in metrics
        }
        self._networks: dict[str, LPIPS | ResNetDistance] = {}
        self._features: FeatureAccumulator | None = None
        for name, title, network in (("lpips", "LPIPS", LPIPS), ("resnet", "The ResNet distance", ResNetDistance)):
            try:
                if name in metrics:
                    self._networks[name] = network.from_pretrained().to(device)
            except ModelError as error:
                warn(f"{title} was not measured: {error}")
        try:
            self._features = FeatureAccumulator(load_inception(device)) if "fid" in metrics else None
        except ModelError as error:
            warn(f"FID and KID were not measured: {error}")

    @torch.no_grad()
    def score(self, references: Tensor, versions: Mapping[str, Tensor]) -> dict[str, dict[str, list[float]]]:
        """Return per-image values, by version and metric."""
        references = references.to(self._device)
        embedded = {name: network.embed(references) for name, network in self._networks.items()}
        if self._features:
            self._features.add(_REFERENCES, references)
        scores = {}
        for version, images in versions.items():
            images = images.to(self._device)
            values = {name: metric(images, references) for name, metric in self._direct.items()}
            for name, network in self._networks.items():
                values[name] = network.distance(network.embed(images), embedded[name])
            if self._features:
                self._features.add(version, images)
            scores[version] = {name: value.tolist() for name, value in values.items()}
        return scores

    def compute_set_distances(self, version: str) -> dict[str, float]:
        """Return FID and KID between all images of `version` and all references."""
        return self._features.compute_distances(version, _REFERENCES) if self._features else {}

    def close(self) -> None:
        if self._features:
            self._features.close()
