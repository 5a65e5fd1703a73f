"""The pseudo-labels that the cue network learns from, computed from the images alone.

Plain clusters of DINO's features split a person into parts, merge two people, and spend slots on the background.
`PseudoLabeler` first learns each token's objectness, and then uses it to reduce all three errors.
"""

from copy import deepcopy

import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae.config import SlotConfig
from slotrae.data.types import Grid
from slotrae.nn.clustering import build_linkage_tree, cut_tree, mean_shift
from slotrae.nn.cues import CueNetwork, smooth_cues
from slotrae.nn.features import FeatureSpace
from slotrae.runtime.digests import compute_tensor_digest
from slotrae.segmentation.refinement import refine_masks

FIT_IMAGE_COUNT = 768
_MAX_TOKEN_PAIRS = FIT_IMAGE_COUNT * 256**2  # `PseudoLabeler.fit` holds all token pairs in memory
_CLUSTER_COUNT = 20  # the first cut, whose connected components are then merged
_MAX_COMPONENTS = 40
_HALO = 0.4  # DINO's features of an object leak into nearby patches, so its mask is down-weighted by this much


class PseudoLabeler:
    def __init__(
        self, features: FeatureSpace, cues: CueNetwork | None = None, sharpness: float = SlotConfig.cue_sharpness
    ) -> None:
        """`cues` is a trained network, whose output is clustered in place of the backbone's features. It is copied."""
        self.features, self.cues, self.sharpness = features, deepcopy(cues), sharpness
        if self.cues and self.cues.center_head and not self.cues.center_head.is_trained:
            # The run added that head, and `sharpness` is meant for it; label as the initial model did.
            self.cues.center_head, self.sharpness = None, SlotConfig.cue_sharpness
        width = features.get_semantic_channels(features.mean).numel()
        self.probe = features.mean.new_zeros(width + 1)
        self.metric = torch.eye(width, device=self.probe.device)

    def compute_digest(self) -> str:
        """A digest of the weights that the labels depend on."""
        cue_weights = self.cues.parameters() if self.cues else ()
        return compute_tensor_digest(
            [self.features.mean, self.features.std, *cue_weights], str(self.sharpness).encode()
        )[:8]

    def fit(self, tokens: Tensor, grid: Grid) -> None:
        """Learn from a sample (B, N, C) of the training images."""
        semantic = self.features.get_semantic_channels(tokens)
        self.probe = _fit_objectness_probe(semantic, grid)
        if self.cues is None:
            is_object = self.predict_objectness(semantic) > 0.7
            self.metric = _fit_metric(semantic, label_connected_components(is_object.long(), grid), is_object)

    def predict_masks(self, tokens: Tensor, grid: Grid, count: int) -> Tensor:
        """Soft masks (B, K, N) for tokens (B, N, C)."""
        semantic = self.features.get_semantic_channels(tokens)
        if self.cues is None:
            shifted = mean_shift(semantic @ self.metric)
        else:
            shifted = smooth_cues(self.cues(tokens, grid), self.sharpness)
        objectness = self.predict_objectness(semantic)
        with torch.autocast(tokens.device.type, enabled=False):
            components = label_connected_components(cut_tree(build_linkage_tree(shifted, grid), _CLUSTER_COUNT), grid)
            members = _merge(
                _keep_largest_components(components, shifted), shifted, objectness, grid, count
            )  # (B, K, N)
            colours = self.features.get_thumbnail(tokens, grid)
            masks = refine_masks(members.unflatten(2, grid), colours, rounds=3)
            mask_weights = 1 - _HALO * (members @ objectness[..., None]) / members.sum(-1, keepdim=True).clamp(min=1)
            masks = F.normalize((masks * mask_weights[..., None]) ** 3, p=1, dim=1)
            return F.adaptive_avg_pool2d(masks, grid).flatten(2)

    def predict_objectness(self, semantic: Tensor) -> Tensor:
        return ((semantic @ self.probe[:-1]).float() + self.probe[-1]).clamp(0, 1)


def get_max_fit_count(token_count: int) -> int:
    """The number of images, of `token_count` tokens each, to pass to `PseudoLabeler.fit`."""
    return min(FIT_IMAGE_COUNT, _MAX_TOKEN_PAIRS // token_count**2)


def label_connected_components(labels: Tensor, grid: Grid) -> Tensor:
    """For labels (B, N), the last token index of each token's 8-connected component."""

    def gather_neighbours(values: Tensor) -> Tensor:
        return F.unfold(values.float().view(-1, 1, *grid), 3, padding=1)  # (B, 9, N)

    is_same_label = gather_neighbours(labels + 1) == (labels + 1)[:, None]
    components = torch.arange(labels.shape[1], device=labels.device).expand_as(labels).contiguous()
    while not torch.equal(grown := (gather_neighbours(components) * is_same_label).amax(1).long(), components):
        components = grown.gather(1, grown)
    return components


def _fit_objectness_probe(semantic: Tensor, grid: Grid) -> Tensor:
    """A linear probe for objectness, whose first labels mark tokens similar to the image's border as background.

    Self-training on its own predictions then moves the decision boundary into the gap between the two classes.
    """
    unit = mean_shift(semantic)
    affinity = (10 * unit @ unit.mT).softmax(-1)  # (B, N, N)
    border = 1 - F.pad(semantic.new_ones(grid[0] - 2, grid[1] - 2), (1, 1, 1, 1)).flatten()
    scores = -(affinity @ border).sqrt()
    inputs = F.pad(semantic.flatten(0, 1), (0, 1), value=1)
    ridge = 0.05 * len(inputs) * torch.eye(inputs.shape[1], device=inputs.device)
    ridge[-1, -1] = 0
    solver = torch.linalg.inv(inputs.T @ inputs + ridge)
    for _ in range(20):
        probe = solver @ (_threshold_scores(scores).flatten().float() @ inputs)
        scores = (affinity @ (inputs @ probe).view(len(affinity), -1, 1))[..., 0]
    return probe


def _threshold_scores(scores: Tensor) -> Tensor:
    """2-means in one dimension."""
    upper = scores > scores.mean()
    for _ in range(5):
        upper = scores > (scores[upper].mean() + scores[~upper].mean()) / 2
    return upper


def _fit_metric(semantic: Tensor, components: Tensor, is_object: Tensor) -> Tensor:
    """A map (C, C) that damps the directions in which one object's parts differ from each other."""
    index = components[..., None].expand_as(semantic)
    means = torch.zeros_like(semantic).scatter_reduce_(1, index, semantic, "mean", include_self=False)
    within = (semantic - means.gather(1, index))[is_object]
    variances, directions = torch.linalg.eigh((within.T @ within).cpu())  # MPS has no eigh
    return (directions / (variances / variances.mean().clamp(min=1e-9) + 0.3)).to(semantic.device)


def _keep_largest_components(components: Tensor, unit: Tensor) -> Tensor:
    """Members (B, P, N) of the largest components. Each other token joins the most similar of them."""
    sizes = torch.zeros_like(components).scatter_add_(1, components, torch.ones_like(components))
    members = (components[:, None] == sizes.argsort(descending=True, stable=True)[:, :_MAX_COMPONENTS, None]).float()
    sizes = members.sum(-1, keepdim=True)
    similarity = (members / sizes.clamp(min=1)) @ unit @ unit.mT + 4 * members - 4 * (sizes == 0)
    return F.one_hot(similarity.argmax(1), members.shape[1]).mT.float()


def _merge(members: Tensor, unit: Tensor, objectness: Tensor, grid: Grid, count: int) -> Tensor:
    """Average linkage of components (B, P, N) down to `count`, with costs that favour merging the background."""
    batch_size, component_count, _ = members.shape
    dilated = F.max_pool2d(members.unflatten(2, grid), 3, 1, 1).flatten(2)
    sums = members @ torch.cat([unit, objectness[..., None], torch.ones_like(objectness)[..., None]], -1)
    touching = dilated @ members.mT
    identity = torch.eye(component_count, device=members.device)
    groups = identity.expand(batch_size, -1, -1)
    for _ in range(component_count - count):
        totals = groups @ sums
        sizes = totals[..., -1:]  # (B, P, 1)
        means, mean_objectness = (totals[..., :-1] / sizes.clamp(min=1)).split([unit.shape[-1], 1], -1)
        lower, higher, smaller = (
            torch.minimum(mean_objectness, mean_objectness.mT),
            torch.maximum(mean_objectness, mean_objectness.mT),
            sizes.minimum(sizes.mT),
        )
        is_disjoint = groups @ touching @ groups.mT == 0
        cost = 1 - means @ means.mT
        cost += 0.3 * lower * is_disjoint * smaller / (smaller + 4)  # objects that do not touch are separate
        cost += 0.2 * (higher - lower)  # an object is not part of its background
        cost *= (0.7 + 0.3 * higher) * (0.7 + 0.3 * lower)
        pair = cost.masked_fill((smaller == 0) | (identity > 0), torch.inf).flatten(1).argmin(1)
        kept, absorbed = identity[pair // component_count], identity[pair % component_count]
        has_too_many = (sizes > 0).sum(1, keepdim=True) > count
        groups = groups + has_too_many * (kept - absorbed)[..., None] * (absorbed[:, None] @ groups)
    merged = groups @ members
    return merged.take_along_dim(merged.sum(-1, keepdim=True).argsort(1, descending=True)[:, :count], 1)
