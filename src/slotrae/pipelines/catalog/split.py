"""Splits images into train and val, with near-duplicates on one side. An image keeps its side when others are added."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from slotrae.pipelines.catalog.records import Catalog
from slotrae.runtime.files import write_json

log = logging.getLogger(__name__)

TRAIN, VAL = "train", "val"
_VAL_FRACTION = 0.2
# Cosine similarities of mean tokens. The stricter ones are for a directory whose images all look alike.
DUPLICATE_THRESHOLDS = (0.85, 0.95, 0.98, 0.995)
_MAX_CLUSTER_FRACTION, _MIN_CLUSTER_LIMIT = 0.9, 25
_CHUNK_PAIRS = 1 << 22


def split_images(catalog: Catalog) -> list[str]:
    """Return each image's side, and store it for the next command."""
    path, digests = catalog.store.state_directory / "split.json", [image.digest for image in catalog.images]
    previous: dict[str, str] = {}
    with suppress(OSError, ValueError):
        previous = dict(json.loads(path.read_bytes()))
    if previous.keys() != set(digests):  # comparing all pairs is the slowest step on many images
        has_instances = (catalog.offsets.diff() > 0).tolist()
        previous = assign_sides(cluster_duplicates(catalog.embeddings), digests, has_instances, previous)
        write_json(path, previous)
    return [previous[digest] for digest in digests]


def cluster_duplicates(embeddings: Tensor) -> list[int]:
    """Return a label for each row of `embeddings` (P, C). A chain of near-duplicates shares one."""
    vectors = F.normalize(embeddings.float(), dim=1)
    for threshold in DUPLICATE_THRESHOLDS:
        labels = _label_components(vectors, threshold)
        if np.bincount(labels).max() <= max(_MIN_CLUSTER_LIMIT, _MAX_CLUSTER_FRACTION * len(labels)):
            break
    if threshold != DUPLICATE_THRESHOLDS[0]:
        log.warning("nearly all images look alike, so only those of similarity %g or more share a side", threshold)
    return labels.tolist()


def assign_sides(
    labels: Sequence[int], digests: Sequence[str], has_instances: Sequence[bool], previous: Mapping[str, str]
) -> dict[str, str]:
    """Return the side of each digest. Clusters with and without instances are divided separately."""
    clusters = defaultdict(list)
    for index in sorted(range(len(labels)), key=digests.__getitem__):  # a random order, whatever the file names
        clusters[labels[index]].append(index)
    strata = {label: any(has_instances[index] for index in indices) for label, indices in clusters.items()}
    known = {label: {previous.get(digests[index]) for index in indices} - {None} for label, indices in clusters.items()}
    image_counts, val_counts, sides = Counter(strata[label] for label in labels), Counter[bool](), dict[str, str]()
    for label in sorted(clusters, key=lambda label: not known[label]):
        size, image_count, val_count = len(clusters[label]), image_counts[strata[label]], val_counts[strata[label]]
        if known[label]:
            is_val = known[label] == {VAL}  # a new image may link both sides; a trained model has seen one of them
        else:
            is_val = val_count + size / 2 <= _VAL_FRACTION * image_count or (not val_count and 2 * size <= image_count)
        val_counts[strata[label]] += size * is_val
        sides |= {digests[index]: VAL if is_val else TRAIN for index in clusters[label]}
    return sides if TRAIN in sides.values() else dict.fromkeys(sides, TRAIN)


def _label_components(vectors: Tensor, threshold: float) -> np.ndarray:
    """Connected components of the similarity graph, a few rows at a time, so that memory stays linear."""
    count = len(vectors)
    labels, row_count = np.arange(count), max(1, _CHUNK_PAIRS // count)
    for start in range(0, count, row_count):
        is_similar = vectors[start : start + row_count] @ vectors[start:].T >= threshold
        first, second = (labels[start + indices.numpy()] for indices in torch.nonzero(is_similar, as_tuple=True))
        graph = coo_array((np.ones(len(first), bool), (first, second)), (count, count))
        labels = connected_components(graph, directed=False)[1][labels]
    return labels
