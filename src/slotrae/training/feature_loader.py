"""Batches of tokens for training, from the feature cache or directly from the backbone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from slotrae.data.augmentation import AugmentedViews
from slotrae.data.feature_cache import CachedArray
from slotrae.data.types import Grid
from slotrae.model import SlotRAE
from slotrae.nn.clustering import LinkageTree, build_linkage_tree
from slotrae.nn.custom import CUSTOM
from slotrae.nn.pixel_decoder import PIXELS_PER_TOKEN
from slotrae.runtime import devices, thread_pools
from slotrae.runtime.digests import compute_tensor_digest
from slotrae.training import distributed
from slotrae.training.batch_shard import BatchShard
from slotrae.version import __version__

_STATISTICS_IMAGE_COUNT = 256


class FeatureBatch(NamedTuple):
    tokens: Tensor  # (B, N, C)
    grid: Grid
    tree: LinkageTree | None  # for slots that start from clusters
    pixels: Tensor | None  # (B, 3, H, W) in 0..1, for the pixel decoder


class FeatureLoader:
    """Extracts a new view for each step until `cache_features` is called; then it cycles through the cached views."""

    def __init__(self, model: SlotRAE, views: AugmentedViews) -> None:
        self.model = model
        self.views = views
        self.cached_features: list[CachedArray | Tensor] = []  # (images, N, C) for each cached view
        self.cached_trees: list[CachedArray | Tensor] = []  # (images, 2, N)
        self.cache_path = Path()
        self.chunk_size = devices.get_inference_batch_size(model.device)
        self.dtype = torch.float32 if devices.get_precision(model.device) == "float32" else torch.float16

    def compute_cache_key(self) -> str:
        """A digest of everything that determines the cached features, apart from the images."""
        features, device = self.model.features, self.model.device
        identity = repr((__version__, features.recipe, device.type, devices.get_precision(device)))
        if features.recipe.backbone != CUSTOM:
            return compute_tensor_digest(features.backbone.state_dict().values(), identity.encode())[:16]
        # The recipe has the digest of a custom backbone's weights. Its output on a fixed image stands for its code.
        side = self.views.side * features.backbone.patch_size
        pixels = torch.randint(256, (1, 3, side, side), generator=torch.Generator().manual_seed(0))
        return compute_tensor_digest([self.extract_features(pixels)], identity.encode())[:16]

    def get_bytes_per_view(self) -> int:
        return len(self.views) * self.views.side**2 * (self.dtype.itemsize * self.model.features.width + 8)

    def measure_seconds_per_image(self) -> tuple[float, float]:
        """Seconds to decode a streamed image (divided among the workers), and seconds to extract and cluster it."""
        indices = np.linspace(0, len(self.views) - 1, self.chunk_size).astype(int).tolist()
        pixels, decode_seconds = devices.measure_time(partial(self._load_pixels, 0, indices), self.model.device)

        def extract() -> None:
            self._build_tree(self.model.features.standardise(self.extract_features(pixels)), self.views.get_grid(0))

        extract_seconds = min(devices.measure_time(extract, self.model.device)[1] for _ in range(2))
        return decode_seconds / thread_pools.get_worker_count() / self.chunk_size, extract_seconds / self.chunk_size

    def cache_features(self, cache_path: Path, count: int) -> None:
        self.cache_path = cache_path
        for view in range(count):
            shape = (len(self.views), int(np.prod(self.views.get_grid(view))), self.model.features.width)
            rows = CachedArray(cache_path / f"{view}.features", shape, self.dtype)
            description = f"features of view {view + 1}/{count}"
            self.cached_features.append(self.fill_array(rows, partial(self._extract_chunks, view), description))

    def sample_features(self, max_count: int) -> Tensor:
        """Raw features (B, N, C) of at most `max_count` evenly spaced images, in the first view."""
        indices = range(0, len(self.views), -(-len(self.views) // max_count))
        if self.cached_features:
            return self.read_rows(self.cached_features[0], indices)
        chunks = [indices[first : first + self.chunk_size] for first in range(0, len(indices), self.chunk_size)]
        return torch.cat(list(self._extract_chunks(0, chunks)))

    def fit_statistics(self) -> None:
        features = self.model.features

        def fit() -> tuple[Tensor, Tensor]:
            features.fit(self.sample_features(_STATISTICS_IMAGE_COUNT))
            return features.mean.cpu(), features.std.cpu()

        for buffer, values in zip((features.mean, features.std), distributed.broadcast_from_main(fit), strict=True):
            buffer.copy_(values)

    def cache_trees(self) -> None:
        """Cluster the cached views. The files are named after the weights that the trees depend on."""
        features, cue_network = self.model.features, self.model.grouper.cue_network
        if self.cached_trees or self.model.config.slots.start != "clusters":
            return
        weights = [features.mean, features.std, *(cue_network.parameters() if cue_network else ())]
        key = distributed.broadcast_from_main(lambda: compute_tensor_digest(weights)[:8])

        def cluster(view: int, chunks: list[range]) -> Iterator[Tensor]:
            for chunk in chunks:
                tokens = features.standardise(self.read_rows(self.cached_features[view], chunk))
                yield torch.stack([part.float() for part in self._build_tree(tokens, self.views.get_grid(view))], 1)

        for view, array in enumerate(self.cached_features):
            shape = (len(self.views), 2, array.shape[1])
            rows = CachedArray(self.cache_path / f"{view}-{key}.trees", shape, torch.float32)
            description = f"clusters of view {view + 1}/{len(self.cached_features)}"
            self.cached_trees.append(self.fill_array(rows, partial(cluster, view), description))

    def iter_batches(
        self, steps: Iterable[int], batch_shard: BatchShard, seed: int, pixels: bool = False, trees: bool = False
    ) -> Iterator[FeatureBatch]:
        """This process's shard of each step's batch, which depends only on `seed` and the step."""
        device, count, cached = self.model.device, len(self.views), self.cached_features

        def load(step: int) -> tuple[int, list[int], Tensor | None, Tensor | None]:
            batch_index, view = divmod(step, len(cached)) if cached else (step, step)
            cycle = view if cached else 0
            indices = sample_indices(count, batch_index, batch_shard, seed, cycle)
            inputs = None  # rows on a GPU are left to the main thread, which may be recording a CUDA graph
            if not cached or isinstance(cached[view], CachedArray):
                inputs = cached[view][indices] if cached else self._load_pixels(view, indices)
            return view, indices, inputs, self.views.load_pixels(view, indices, PIXELS_PER_TOKEN) if pixels else None

        for view, indices, inputs, targets in thread_pools.map_prefetched(load, steps):
            grid = self.views.get_grid(view)
            if inputs is None:
                raw = self.read_rows(cached[view], indices)
            else:
                raw = devices.to_device(inputs, device) if cached else self.extract_features(inputs)
            tokens = self.model.features.standardise(raw)
            tree = None
            if trees and self.cached_trees:
                parent, similarity = self.read_rows(self.cached_trees[view], indices).unbind(1)
                tree = LinkageTree(parent.long(), similarity.contiguous())
            elif trees and self.model.config.slots.start == "clusters":
                tree = self._build_tree(tokens, grid)
            targets = None if targets is None else devices.to_device(targets, device) / 255
            yield FeatureBatch(tokens, grid, tree, targets)

    def read_rows(self, rows: CachedArray | Tensor, indices: Sequence[int]) -> Tensor:
        if isinstance(rows, CachedArray):
            return devices.to_device(rows[indices], self.model.device)
        return rows[devices.to_device(torch.tensor(indices), rows.device)]

    def _load_pixels(self, view: int, indices: Sequence[int]) -> Tensor:
        return self.views.load_pixels(view, indices, self.model.features.backbone.patch_size)

    def _extract_chunks(self, view: int, chunks: list[range]) -> Iterator[Tensor]:
        return map(self.extract_features, thread_pools.map_prefetched(partial(self._load_pixels, view), chunks))

    def extract_features(self, pixels: Tensor) -> Tensor:
        with torch.no_grad(), devices.autocast(self.model.device):
            parts = devices.to_device(pixels, self.model.device).split(self.chunk_size)
            return torch.cat([self.model.features.extract(part / 255) for part in parts]).to(self.dtype)

    def _build_tree(self, tokens: Tensor, grid: Grid) -> LinkageTree:
        with torch.no_grad(), devices.autocast(self.model.device):
            return build_linkage_tree(self.model.grouper.compute_cues(tokens, grid), grid)

    def fill_array(
        self, rows: CachedArray, compute: Callable[[list[range]], Iterable[Tensor]], description: str
    ) -> CachedArray | Tensor:
        """Compute the missing rows in all processes. They are copied to the GPU if 70% of its memory remains free."""
        device = self.model.device
        distributed.run_with_distributed_map(
            partial(rows.fill, chunk_size=self.chunk_size, description=description),
            lambda chunks: map(Tensor.cpu, compute(chunks)),
        )
        if device.type != "cuda":
            return rows
        free, total = torch.cuda.mem_get_info(device)
        if free - rows.nbytes < 0.7 * total:
            return rows
        device_rows = torch.empty(rows.shape, dtype=rows.dtype, device=device)
        for chunk in rows.get_chunk_ranges(self.chunk_size):
            device_rows[chunk.start : chunk.stop] = rows[chunk]
        return device_rows


def sample_indices(count: int, batch_index: int, batch_shard: BatchShard, seed: int, cycle: int = 0) -> list[int]:
    """This process's indices in a batch, from shuffled epochs over `count` items. Each `cycle` has its own order."""
    positions = range(batch_index * batch_shard.size, (batch_index + 1) * batch_shard.size)[batch_shard.rows]
    return [int(_get_permutation(seed, cycle, n // count, count)[n % count]) for n in positions]


@lru_cache(maxsize=32)
def _get_permutation(seed: int, cycle: int, epoch: int, image_count: int) -> np.ndarray:
    return np.random.default_rng([seed, cycle, epoch]).permutation(image_count)
