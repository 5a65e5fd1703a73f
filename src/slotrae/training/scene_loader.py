"""Batches of pasted scenes, whose features and labels are computed once and cached."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from slotrae.data.feature_cache import CachedArray
from slotrae.data.images.reader import to_tensor
from slotrae.data.types import Grid
from slotrae.runtime import thread_pools
from slotrae.segmentation.geometry import resize_labels
from slotrae.training import distributed
from slotrae.training.batch_shard import BatchShard
from slotrae.training.feature_loader import FeatureLoader, sample_indices
from slotrae.training.pseudo_labeler import PseudoLabeler
from slotrae.training.scene_composer import PastedScene, SceneComposer
from slotrae.training.source_images import SourceLabeler

# One scene in this many is an unedited window of a source image's own tokens, which costs no backbone pass.
# It divides the chunk size, so each chunk starts with a composed scene.
_WINDOW_PERIOD = 4
_CELLS = 4  # stored labels along each side of a token
_LABEL_CHANNELS = 2 * _CELLS**2  # each cell's segment and that segment's objectness follow a token's features


class SceneBatch(NamedTuple):
    tokens: Tensor  # (B, N, C)
    grid: Grid
    masks: Tensor  # (B, K, N): the fraction of each token that a segment covers; all zero for padding
    objectness: Tensor  # (B, K) in 0..1; `PASTED_OBJECTNESS` for a pasted object


class SceneLoader:
    """Call `cache_scenes` in every process before reading."""

    def __init__(self, loader: FeatureLoader, pseudo_labeler: PseudoLabeler) -> None:
        self.loader, self.pseudo_labeler = loader, pseudo_labeler
        self.grid = loader.views.get_grid(0)
        self.rows: CachedArray | Tensor = torch.empty(0)  # (scenes, N, C + _LABEL_CHANNELS)

    def __len__(self) -> int:
        return self.rows.shape[0]

    def cache_scenes(self, scene_count: int, image_count: int) -> None:
        """Compose `scene_count` scenes from `image_count` images, unless that was already done."""
        if len(self):
            return
        loader, features = self.loader, self.loader.model.features
        digest = distributed.broadcast_from_main(self.pseudo_labeler.compute_digest)
        key = f"{image_count}-{loader.model.config.slots.count}-{digest}"
        shape = (scene_count, self.grid[0] * self.grid[1], features.width + _LABEL_CHANNELS)
        labeler = SourceLabeler(loader, self.pseudo_labeler, image_count)
        composer = SceneComposer(labeler.label_images(key), self.grid[0] * features.backbone.patch_size)
        rows = CachedArray(loader.cache_path / f"scenes-{scene_count}-{key}.features", shape, loader.dtype)
        self.rows = loader.fill_array(
            rows, partial(self._extract_chunks, composer, labeler), "features of pasted scenes"
        )

    def read_scenes(self, indices: list[int]) -> SceneBatch:
        rows = self.loader.read_rows(self.rows, indices)
        raw, labels, cell_objectness = rows.split([rows.shape[-1] - _LABEL_CHANNELS, _CELLS**2, _CELLS**2], -1)
        labels = labels.long()  # (B, N, cells)
        counts = labels.new_zeros(*labels.shape[:2], int(labels.max()) + 1)
        masks = counts.scatter_add_(2, labels, torch.ones_like(labels)).mT / _CELLS**2
        objectness = masks.new_zeros(masks.shape[:2]).scatter_(1, labels.flatten(1), cell_objectness.flatten(1).float())
        return SceneBatch(self.loader.model.features.standardise(raw), self.grid, masks, objectness)

    def iter_batches(self, steps: Iterable[int], batch_shard: BatchShard, seed: int) -> Iterator[SceneBatch]:
        """This process's shard of each step's batch, which depends only on `seed` and the step."""
        return (self.read_scenes(sample_indices(len(self), step, batch_shard, seed)) for step in steps)

    def _extract_chunks(self, composer: SceneComposer, labeler: SourceLabeler, chunks: list[range]) -> Iterator[Tensor]:
        def compose_chunk(chunk: range) -> list[PastedScene]:
            return [composer.compose_scene(index - index // _WINDOW_PERIOD) for index in chunk if not _is_window(index)]

        for chunk, scenes in zip(chunks, thread_pools.map_prefetched(compose_chunk, chunks), strict=True):
            features = self.loader.extract_features(torch.stack([to_tensor(scene.image) for scene in scenes]))
            rows = [self._build_row(raw, *scene[1:]) for raw, scene in zip(features, scenes, strict=True)]
            for index in filter(_is_window, chunk):
                rows.insert(index - chunk.start, self._crop_window(composer, labeler, index))
            yield torch.stack(rows)

    def _crop_window(self, composer: SceneComposer, labeler: SourceLabeler, index: int) -> Tensor:
        source_index, side, patch = index // _WINDOW_PERIOD % len(composer.sources), self.grid[0], labeler.patch_size
        source, features = composer.sources[source_index], labeler.read_features(source_index)
        top, left = np.random.default_rng(index).integers(np.array(features.shape[:2]) - side + 1).tolist()
        labels = source.labels[top * patch : (top + side) * patch, left * patch : (left + side) * patch]
        window = features[top : top + side, left : left + side].flatten(0, 1)
        return self._build_row(window, labels, source.objectness.tolist())

    def _build_row(self, features: Tensor, labels: NDArray[np.int16], objectness: list[float]) -> Tensor:
        """Append the label channels to `features` (N, C), for pixel `labels` (H, W)."""
        cells = resize_labels(torch.from_numpy(labels), (_CELLS * self.grid[1], _CELLS * self.grid[0])).long()
        maps = torch.stack([cells.float(), torch.tensor(objectness)[cells]])
        return torch.cat([features, F.pixel_unshuffle(maps, _CELLS).flatten(1).T.to(features)], -1)


def _is_window(index: int) -> bool:
    return index % _WINDOW_PERIOD == _WINDOW_PERIOD - 1
