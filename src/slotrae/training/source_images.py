"""The pseudo-labelled images from which training scenes are composed."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from slotrae.data.feature_cache import CachedArray
from slotrae.data.images.reader import compute_grid, to_tensor
from slotrae.data.types import Grid
from slotrae.runtime import devices, thread_pools
from slotrae.segmentation.components import label_components, remove_specks
from slotrae.segmentation.refinement import compute_label_map
from slotrae.training.feature_loader import FeatureLoader
from slotrae.training.pseudo_labeler import PseudoLabeler, get_max_fit_count
from slotrae.training.scene_composer import SourceImage

ZOOM = 1.5  # of the resolution at which images are labelled, over that of the scenes
_MIN_SEGMENT_TOKENS = 1.5


class SourceLabeler:
    """Labels `count` random training images, each cropped to 4:3 or 3:4 so that all have one token count."""

    def __init__(self, loader: FeatureLoader, pseudo_labeler: PseudoLabeler, count: int) -> None:
        self.loader, self.pseudo_labeler = loader, pseudo_labeler
        self.patch_size = loader.model.features.backbone.patch_size
        self.landscape_grid = compute_grid(4 / 3, int(ZOOM * loader.views.side))
        indices = np.random.default_rng(0).permutation(len(loader.views))[:count].tolist()
        self.images = list(thread_pools.map_prefetched(self._load_image, indices))
        shape = (len(indices), int(np.prod(self.landscape_grid)), loader.model.features.width)
        rows = CachedArray(loader.cache_path / f"sources-{len(indices)}.features", shape, loader.dtype)
        self.features = loader.fill_array(rows, self._extract_chunks, "features of the images to paste")

    def label_images(self, key: str) -> list[SourceImage]:
        """Fit the pseudo-labeler and apply it. `key` identifies its weights in the cache."""
        self._fit_pseudo_labeler()
        shape = (len(self.images), self.features.shape[1] * self.patch_size**2)
        rows = CachedArray(self.loader.cache_path / f"sources-{key}.labels", shape, torch.uint8)
        labels = self.loader.fill_array(rows, self._label_chunks, "pseudo-labels")
        return [self._build_source(index, labels[[index]].cpu()) for index in range(len(self.images))]

    def read_features(self, index: int) -> Tensor:
        """The raw features (h, w, C) of an image."""
        row_count = self.images[index].height // self.patch_size
        return self.loader.read_rows(self.features, [index])[0].unflatten(0, (row_count, -1))

    def _load_image(self, index: int) -> Image.Image:
        image, (short, long) = self.loader.views.load_image(index), self.landscape_grid
        columns, rows = (long, short) if image.width >= image.height else (short, long)
        return ImageOps.fit(image, (columns * self.patch_size, rows * self.patch_size))

    def _extract_chunks(self, chunks: list[range]) -> Iterator[Tensor]:
        for chunk in chunks:
            yield torch.cat([self.loader.extract_features(to_tensor(self.images[index])[None]) for index in chunk])

    def _read_tokens(self, index: int) -> tuple[Tensor, Grid]:
        """Tokens (N, C) and their grid."""
        tokens = self.loader.model.features.standardise(self.read_features(index))
        return tokens.flatten(0, 1), (tokens.shape[0], tokens.shape[1])

    def _fit_pseudo_labeler(self) -> None:
        """On every other row and column of tokens, so that more images fit in memory. Portraits are transposed."""
        rows, columns = ((side + 1) // 2 for side in self.landscape_grid)
        samples = []
        for index in range(len(self.images))[: get_max_fit_count(rows * columns)]:
            tokens, grid = self._read_tokens(index)
            sample = tokens.unflatten(0, grid)[::2, ::2]
            samples.append((sample if grid == self.landscape_grid else sample.transpose(0, 1)).flatten(0, 1))
        self.pseudo_labeler.fit(torch.stack(samples), (rows, columns))

    def _label_chunks(self, chunks: list[range]) -> Iterator[Tensor]:
        def predict_labels(index: int) -> Tensor:
            (tokens, grid), model = self._read_tokens(index), self.loader.model
            with torch.no_grad(), devices.autocast(model.device):
                masks = self.pseudo_labeler.predict_masks(tokens[None], grid, model.config.slots.count)[0]
            masks = masks[masks.sum(1) > 0].float().cpu().unflatten(1, grid)
            return compute_label_map(masks, self.images[index]).flatten()

        return (torch.stack([predict_labels(index) for index in chunk]).byte() for chunk in chunks)

    def _build_source(self, index: int, flat_labels: Tensor) -> SourceImage:
        """Drop tiny segments, and make each connected component of an object a segment."""
        image, tokens = self.images[index], self._read_tokens(index)[0]
        semantic = self.loader.model.features.get_semantic_channels(tokens)
        values = torch.cat([self.pseudo_labeler.predict_objectness(semantic)[:, None], semantic], 1).cpu()

        def compute_segment_means(labels: np.ndarray) -> Tensor:
            masks = torch.from_numpy(labels) == torch.arange(labels.max() + 1)[:, None, None]
            # Squared, because a token on a boundary describes both sides.
            return F.normalize(F.avg_pool2d(masks.float(), self.patch_size).flatten(1) ** 2, p=1, dim=1) @ values

        labels = flat_labels.view(image.height, image.width).numpy()
        labels = remove_specks(labels, _MIN_SEGMENT_TOKENS * self.patch_size**2, keep_labels=False)
        is_object = (compute_segment_means(labels)[:, 0] > 0.5).numpy()
        components, segments = label_components(labels)
        segments = np.where(is_object[segments], len(is_object) + np.arange(len(segments)), segments)
        labels = np.unique(segments, return_inverse=True)[1].astype(np.int16)[components]
        means = compute_segment_means(labels)
        return SourceImage(image, labels, means[:, 0].numpy(), F.normalize(means[:, 1:], dim=1).numpy())
