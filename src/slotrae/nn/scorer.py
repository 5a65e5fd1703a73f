"""The learned part of an instance's score."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STATISTIC_COUNT = 14  # of `segmentation.instance_proposals.RegionStatistics`
_EMBEDDING_WIDTH, _HIDDEN_WIDTH = 16, 64


class InstanceScorer(nn.Module):
    """Predicts how well each region of an image matches one whole object.

    Args:
        semantic_width: C, the backbone's channels of a token.

    Attributes:
        probe: (C + 1,) weights and bias of the linear map from a token to its objectness; zero until it is trained.
    """

    probe: Tensor

    def __init__(self, semantic_width: int) -> None:
        super().__init__()
        self.register_buffer("probe", torch.zeros(semantic_width + 1))
        self.embed = nn.Linear(semantic_width, _EMBEDDING_WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(STATISTIC_COUNT + 2 * _EMBEDDING_WIDTH, _HIDDEN_WIDTH),
            nn.SiLU(),
            nn.Linear(_HIDDEN_WIDTH, _HIDDEN_WIDTH),
            nn.SiLU(),
            nn.Linear(_HIDDEN_WIDTH, 1),
        )

    def forward(self, tokens: Tensor, regions: Tensor, surroundings: Tensor, statistics: Tensor) -> Tensor:
        """Score regions.

        Args:
            tokens: (B, N, C).
            regions: (B, P, N) of zeros and ones.
            surroundings: (B, P, N) likewise: the tokens around each region.
            statistics: (B, P, 14) non-negative measures of each region's shape, contrast and stability.

        Returns:
            Logits (B, P).
        """
        embedded = self.embed(tokens)
        pooled = [F.normalize(masks, p=1, dim=-1) @ embedded for masks in (regions, surroundings)]
        return self.mlp(torch.cat([(statistics + 0.01).log() + 1, *pooled], -1))[..., 0].float()


def apply_probe(probe: Tensor, tokens: Tensor) -> Tensor:
    """Return the objectness (..., N) in 0..1 of `tokens` (..., N, C), by the linear `probe` (C + 1,)."""
    return ((tokens @ probe[:-1]).float() + probe[-1]).clamp(0, 1)
