"""Clusters instance descriptors. The centroids are stored, so that later instances join the same groups."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from slotrae.runtime.digests import compute_tensor_digest
from slotrae.runtime.files import write_bytes

MAX_GROUP_COUNT = 1000
_MAX_DEFAULT_GROUP_COUNT = 40
_WARD_SAMPLE_SIZE = 4000  # its time and memory are quadratic
_K_MEANS_SAMPLE_SIZE = 50_000
_K_MEANS_ITERATIONS = 10
_CHUNK_ROWS = 16_384


class Assignment(NamedTuple):
    group_ids: Tensor  # (N,) from 1
    similarities: Tensor  # (N,) to the group's centroid


@dataclass(frozen=True)
class Grouping:
    mean: Tensor  # (C,) of the descriptors that were clustered
    centroids: Tensor  # (G, C) unit vectors; row i is the group with id i + 1
    requested_count: int
    """May exceed G, if there were too few distinct instances."""
    feature_id: str

    @property
    def id(self) -> str:
        return compute_tensor_digest([self.mean, self.centroids], self.feature_id.encode())[:16]

    @classmethod
    def fit(cls, descriptors: Tensor, count: int | None, feature_id: str) -> Self:
        """Ward's clustering of a sample of `descriptors` (N, C), refined by spherical k-means. The largest is first."""
        count = count or min(_MAX_DEFAULT_GROUP_COUNT, math.ceil(math.sqrt(len(descriptors))))
        order = torch.randperm(len(descriptors), generator=torch.Generator().manual_seed(0))
        sample = descriptors[order[:_K_MEANS_SAMPLE_SIZE]].float()
        mean = sample.mean(0)
        vectors = center_descriptors(sample, mean)
        centroids = _compute_centroids(
            vectors[:_WARD_SAMPLE_SIZE], _cluster_by_ward(vectors[:_WARD_SAMPLE_SIZE], count)
        )
        for _ in range(_K_MEANS_ITERATIONS):
            centroids = _compute_centroids(vectors, (vectors @ centroids.T).argmax(1))
        sizes = (vectors @ centroids.T).argmax(1).bincount(minlength=len(centroids))
        return cls(mean, centroids[sizes.argsort(descending=True, stable=True)], count, feature_id)

    @classmethod
    def load(cls, directory: Path, grouping_id: str) -> Self | None:
        """None if the file is missing or corrupt."""
        try:
            with safe_open(_get_path(directory, grouping_id), "pt") as file:
                mean, centroids = (file.get_tensor(name).clone() for name in ("mean", "centroids"))
                return cls(mean, centroids, int(file.metadata()["requested_count"]), file.metadata()["feature_id"])
        except OSError, SafetensorError:
            return None

    def save(self, directory: Path) -> None:
        """The name has the id, so that a backup of an earlier `groups.json` still finds its centroids."""
        metadata = {"requested_count": str(self.requested_count), "feature_id": self.feature_id}
        write_bytes(_get_path(directory, self.id), save({"mean": self.mean, "centroids": self.centroids}, metadata))

    def assign_groups(self, descriptors: Tensor) -> Assignment:
        """Each instance joins its nearest centroid, whichever other instances there are."""
        chunks = descriptors.split(_CHUNK_ROWS)
        nearest = [(center_descriptors(chunk, self.mean) @ self.centroids.T).max(1) for chunk in chunks]
        similarities, indices = (torch.cat(column) for column in zip(*nearest, strict=True))
        return Assignment(indices + 1, similarities)


def center_descriptors(descriptors: Tensor, mean: Tensor) -> Tensor:
    """Return unit vectors (..., C) without the component that all instances share."""
    return F.normalize(descriptors.float() - mean, dim=-1)


def _cluster_by_ward(vectors: Tensor, count: int) -> Tensor:
    from scipy.cluster.hierarchy import fcluster, linkage  # slow to import, and `search` does not need it
    from scipy.spatial.distance import squareform

    if len(vectors) == 1:
        return torch.zeros(1, dtype=torch.long)
    distances = squareform(torch.cdist(vectors, vectors).numpy(), checks=False)
    return torch.from_numpy(fcluster(linkage(distances, "ward"), count, "maxclust")).long()


def _compute_centroids(vectors: Tensor, labels: Tensor) -> Tensor:
    """Return the direction (G, C) of each non-empty cluster's mean."""
    clusters, indices = labels.unique(return_inverse=True)
    return F.normalize(vectors.new_zeros(len(clusters), vectors.shape[1]).index_add_(0, indices, vectors), dim=1)


def _get_path(directory: Path, grouping_id: str) -> Path:
    return directory / f"centroids-{grouping_id}.safetensors"
