"""Tokens to slots: the encoder, the starting slots, Slot Attention and the glimpse, as the settings combine them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from slotrae.config import SlotConfig
from slotrae.data.types import Grid
from slotrae.errors import SettingsError
from slotrae.nn.clustering import LinkageTree, build_linkage_tree, count_clusters, cut_tree, mean_shift
from slotrae.nn.cues import CueNetwork, smooth_cues
from slotrae.nn.custom import GrouperProtocol
from slotrae.nn.glimpse import GlimpseEncoder, get_slot_size
from slotrae.nn.layers import coordinates, create_mlp
from slotrae.nn.slot_attention import SlotAttention
from slotrae.runtime.digests import compute_tensor_digest

MIN_SLOT_COUNT, MAX_SLOT_COUNT = 2, 16  # where the count depends on the image


class ClusterSeeds(NamedTuple):
    """The clusters that slots start from."""

    members: Tensor  # (B, K, N), all zero for padding
    masks: Tensor  # (B, K, N), soft: by each token's similarity to the clusters' means

    @classmethod
    def from_members(cls, members: Tensor) -> ClusterSeeds:
        """Seeds whose masks follow `members` (B, K, N), the fraction of each token that each region covers."""
        return cls(members, F.normalize(members + 0.02 * (members.sum(-1, keepdim=True) > 0), p=1, dim=1))

    def downsample(self, grid: Grid, factor: int) -> ClusterSeeds:
        """Return the seeds on a grid `factor` times as coarse as `grid`."""
        return ClusterSeeds(*(F.avg_pool2d(maps.unflatten(2, grid), factor).flatten(2) for maps in self))


class Grouping(NamedTuple):
    """The slots of a batch.

    Attributes:
        slots: (B, K, D).
        masks: (B, K, N) from `Grouper`, or (B, K, h, w) from `SlotRAE.group_tokens`. They sum to 1 over the slots.
        valid: (B, K) booleans, False for padding.
    """

    slots: Tensor
    masks: Tensor
    valid: Tensor


class Grouper(nn.Module):
    """Maps tokens to slots: starting slots, Slot Attention, and then each slot's pose and glimpse.

    Args:
        config: The slot settings.
        token_width: The channels C of a token.
        semantic_width: How many of them, at the start, are the backbone's.
        custom: A module to use instead of the starting slots and Slot Attention.

    Attributes:
        slot_size: The size D of a slot vector.
    """

    def __init__(
        self, config: SlotConfig, token_width: int, semantic_width: int, custom: GrouperProtocol | None = None
    ) -> None:
        super().__init__()
        self.config = config
        self.semantic_width = semantic_width or token_width
        self.slot_size = get_slot_size(config)
        width = config.width
        self.cue_network = CueNetwork(token_width, config.cues, config.cue_centers) if config.cues else None
        self.custom: Any = custom
        if custom is None:
            self.encoder = (
                ConvEncoder(token_width, width) if config.encoder == "cnn" else create_mlp(token_width, width, width)
            )
            self.attention = SlotAttention(width, config.iterations, config.last_step_gradient, bool(config.anchor))
        self.glimpse = None
        if config.glimpse:
            self.glimpse = GlimpseEncoder(token_width, config.glimpse, config.glimpse_channels, config.glimpse_depth)
        if config.start == "clusters":
            self.from_cluster = nn.Linear(token_width, width)
        elif custom is None:
            self.start_mean = nn.Parameter(torch.randn(config.count if config.start == "learned" else 1, width))
        if config.start == "gaussian":
            self.start_log_std = nn.Parameter(torch.zeros(width))

    def compute_id(self) -> str:
        """Return a digest of a sample of Slot Attention's weights and, if the glimpse has an encoder, of its own."""
        if self.custom is None:
            samples = [[self.attention.value.weight[0]]]
        else:
            samples = [[weight.flatten()[:256] for weight in self.custom.parameters()]]
        if self.glimpse is not None and self.glimpse.encoder is not None:
            samples.append([self.glimpse.detail.weight[0]])
        return "-".join(compute_tensor_digest(sample)[:16] for sample in samples)

    def cluster_tokens(
        self,
        tokens: Tensor,
        grid: Grid,
        count: int,
        split: float = 0.0,
        build_tree: Callable[[Tensor, Grid], LinkageTree] = build_linkage_tree,
    ) -> ClusterSeeds:
        """Cluster the cues of a batch.

        Args:
            tokens: (B, N, C).
            grid: (h, w), where N = h * w.
            count: The cluster count K.
            split: If above 0, each image gets its own count, as `SlotConfig.split` describes, padded to K = 16.
            build_tree: Computes the linkage tree of cues (B, N, E) on `grid`.

        Returns:
            The `seeds` argument of `forward`.
        """
        cues = self.compute_cues(tokens, grid)
        tree = build_tree(cues, grid)
        if not split:
            return self.compute_seeds(cues, cut_tree(tree, count), count)
        counts = count_clusters(tree, split).clamp(MIN_SLOT_COUNT, MAX_SLOT_COUNT)
        return self.compute_seeds(cues, cut_tree(tree, counts), MAX_SLOT_COUNT)

    def compute_start(self, noise: Tensor) -> Tensor:
        """Return the starting slots (B, K, width) of `start="gaussian"` for standard normal `noise` (B, K, width)."""
        return self.start_mean + noise * self.start_log_std.exp()

    def compute_cues(self, tokens: Tensor, grid: Grid) -> Tensor:
        """Return the unit vectors (B, N, E) that `start="clusters"` clusters, for `tokens` (B, N, C)."""
        if self.cue_network is None:
            return mean_shift(tokens[..., : self.semantic_width])
        return smooth_cues(self.cue_network(tokens, grid), self.config.cue_sharpness)

    def compute_seeds(self, cues: Tensor, clusters: Tensor, count: int) -> ClusterSeeds:
        """Return seeds from `cues` (B, N, E) and their labels `clusters` (B, N), padded to `count`."""
        members = (clusters[:, None] == torch.arange(count, device=cues.device)[:, None]).float()
        return ClusterSeeds(members, self.compute_seed_masks(cues, members))

    def compute_seed_masks(self, cues: Tensor, members: Tensor) -> Tensor:
        """Return soft masks (B, K, N), by the similarity of `cues` (B, N, E) to the mean cue of `members` (B, K, N)."""
        with torch.autocast(cues.device.type, enabled=False):
            logits = self.config.anchor * F.normalize(members @ cues, dim=-1) @ cues.mT
        return logits.masked_fill(members.sum(-1, keepdim=True) == 0, -1e4).softmax(1)

    def forward(
        self,
        tokens: Tensor,
        grid: Grid,
        valid: Tensor,
        noise: Tensor | None = None,
        seeds: ClusterSeeds | None = None,
        visible: Tensor | None = None,
        start: Tensor | None = None,
    ) -> Grouping:
        """Group the tokens of a batch.

        Args:
            tokens: (B, N, C).
            grid: (h, w), where N = h * w.
            valid: (B, K) booleans, False for padding.
            noise: (B, K, width) standard normal values, for `start="gaussian"`.
            seeds: The result of `cluster_tokens`, for `start="clusters"`.
            visible: (B, N) booleans: the tokens that the slots may read; by default all.
            start: (B, K, width) starting slots, instead of the configured ones.

        Returns:
            Slots (B, K, D), masks (B, K, N), and `valid` (B, K) without the slots whose cluster is empty or hidden.

        Raises:
            SettingsError: A custom module returned other shapes than `GrouperProtocol` states.
        """
        slots, masks, valid = self.attend(tokens, grid, valid, noise, seeds, visible, start)
        return Grouping(self.add_glimpse(slots, masks, tokens, grid, visible), masks, valid)

    def attend(
        self,
        tokens: Tensor,
        grid: Grid,
        valid: Tensor,
        noise: Tensor | None = None,
        seeds: ClusterSeeds | None = None,
        visible: Tensor | None = None,
        start: Tensor | None = None,
    ) -> Grouping:
        """Run `forward` without the glimpse, so that the slots are the appearances (B, K, width)."""
        if self.custom is not None:
            return self._run_custom(tokens, grid, valid)
        prior = torch.zeros_like(valid, dtype=tokens.dtype)[..., None]
        if seeds is not None:
            members = seeds.members if visible is None else seeds.members * visible[:, None]
            valid = valid & (members.sum(-1) > 0)
            start = self.from_cluster(F.normalize(members, p=1, dim=-1) @ tokens).float() if start is None else start
            prior = seeds.masks.clamp(min=1e-12).log()
        elif start is None:
            start = self.start_mean.expand(len(tokens), -1, -1) if noise is None else self.compute_start(noise)
        prior = prior.masked_fill(~valid[..., None], -1e4)

        hidden = self.encoder(tokens, grid) if isinstance(self.encoder, ConvEncoder) else self.encoder(tokens)
        slots, masks = self.attention(hidden.float(), start, prior, visible)
        return Grouping(slots, masks, valid)

    def add_glimpse(self, slots: Tensor, masks: Tensor, tokens: Tensor, grid: Grid, visible: Tensor | None) -> Tensor:
        """Return complete slots (B, K, D), from the `slots` and `masks` that `attend` returned."""
        if self.glimpse is None:
            return slots
        # Sharpened, so that a slot encodes little of its neighbours. Detached, because the gradient would push
        # the masks towards regions of equal size.
        owned = F.normalize(masks.detach().clamp(min=1e-4) ** 4, p=1, dim=1)
        return self.glimpse(slots, tokens, owned if visible is None else owned * visible[:, None], grid)

    def _run_custom(self, tokens: Tensor, grid: Grid, valid: Tensor) -> Grouping:
        result = self.custom(tokens, grid, valid)
        expected = [(*valid.shape, self.config.width), (*valid.shape, tokens.shape[1])]
        actual = [tuple(each.shape) for each in result] if isinstance(result, tuple | list) else type(result).__name__
        if actual != expected:
            raise SettingsError(
                f"grouper returned {actual}; expected {expected}: slots (B, K, slots.width) and masks (B, K, N)"
            )
        return Grouping(result[0].float(), result[1].float(), valid)


class ConvEncoder(nn.Module):
    """The original Slot Attention's encoder, for tokens that are raw pixels and carry no position."""

    def __init__(self, token_width: int, width: int) -> None:
        super().__init__()
        layers = [(nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU()) for inputs in (token_width, width, width, width)]
        self.convolutions = nn.Sequential(*(part for layer in layers for part in layer))
        self.position = nn.Linear(2, width)
        self.out = nn.Sequential(nn.LayerNorm(width), create_mlp(width, width, width))

    def forward(self, tokens: Tensor, grid: Grid) -> Tensor:
        maps = self.convolutions(rearrange(tokens, "b (h w) c -> b c h w", h=grid[0]))
        return self.out((maps.flatten(2).mT + self.position(coordinates(grid, tokens.device))).float())
