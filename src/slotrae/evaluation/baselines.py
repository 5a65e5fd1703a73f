"""Object discovery with no training: k-means, or average linkage, on the frozen backbone's features."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotrae.config import MAX_SLOTS, FeatureRecipe, check_range
from slotrae.nn.clustering import build_linkage_tree, cut_tree
from slotrae.nn.features import FeatureSpace
from slotrae.runtime import devices, packed_layers

BASELINES = ("kmeans", "linkage")
DEFAULT_BACKBONE = "dinov2-small-registers"
DEFAULT_CLUSTER_COUNT = 7
_KMEANS_ITERATIONS = 50


@dataclass(frozen=True)
class Clusters:
    slots: Tensor  # (K, C) each cluster's mean feature
    masks: Tensor  # (K, h, w) one-hot


class ClusterBaseline(nn.Module):
    """Has the `encode` method of a model, with clusters as slots."""

    def __init__(self, method: str, backbone: str, device: torch.device) -> None:
        super().__init__()
        self.method, self.backbone = method, backbone
        self.features = FeatureSpace(FeatureRecipe(backbone=backbone, colour_cells=0))
        packed_layers.optimize_backbone(self.features.backbone, device)
        self.to(device).eval()

    @property
    def input_size(self) -> int:
        return self.features.recipe.grid * self.features.backbone.patch_size

    @property
    def device(self) -> torch.device:
        return self.features.mean.device

    @torch.no_grad()
    def encode(
        self, images: list[Tensor], slots: int | None = None, seed: int = 0, fast: bool = True
    ) -> Sequence[Clusters]:
        """Cluster (3, S, S) images in 0..1. `fast` is ignored: a baseline has one backbone pass."""
        side, count = self.features.recipe.grid, check_range("slots", slots or DEFAULT_CLUSTER_COUNT, MAX_SLOTS)
        batches = torch.stack(images).to(self.device).split(devices.get_inference_batch_size(self.device))
        with devices.autocast(self.device):
            features = torch.cat([self.features.extract(batch) for batch in batches]).float()  # (B, N, C)
        if self.method == "kmeans":
            labels = kmeans(features, count, seed)
        else:
            labels = cut_tree(build_linkage_tree(features, (side, side)), count)
        masks = _one_hot(labels, count)  # (B, K, N)
        means = masks @ features / masks.sum(-1, keepdim=True).clamp_min(1)
        return list(map(Clusters, means.cpu(), masks.unflatten(-1, (side, side)).cpu(), strict=True))


def kmeans(features: Tensor, count: int, seed: int) -> Tensor:
    """(B, N, C) to (B, N) labels: Lloyd's iterations from a k-means++ start, for all images at once."""
    centres = _initialize_centres(features, count, seed)
    labels = torch.cdist(features, centres).argmin(-1)
    for _ in range(_KMEANS_ITERATIONS):
        members = _one_hot(labels, count)
        sizes = members.sum(-1, keepdim=True)
        centres = torch.where(sizes > 0, members @ features / sizes.clamp_min(1), centres)
        previous, labels = labels, torch.cdist(features, centres).argmin(-1)
        if torch.equal(previous, labels):
            break
    return labels


def _initialize_centres(features: Tensor, count: int, seed: int) -> Tensor:
    """k-means++. Every image gets the same random draws, so its clusters do not depend on its batch."""
    draws = torch.rand(count, generator=torch.Generator().manual_seed(seed)).tolist()
    images = torch.arange(len(features), device=features.device)
    weights = torch.ones_like(features[..., 0])  # (B, N)
    centres: list[Tensor] = []
    for draw in draws:
        cumulative = weights.cumsum(-1)
        centres.append(features[images, (cumulative < draw * cumulative[:, -1:]).sum(-1)])
        distances = (features - centres[-1][:, None]).square().sum(-1)
        weights = distances if len(centres) == 1 else torch.minimum(weights, distances)
    return torch.stack(centres, dim=1)


def _one_hot(labels: Tensor, count: int) -> Tensor:
    return F.one_hot(labels, count).mT.float()
