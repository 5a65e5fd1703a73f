"""Encodes windows of one image as `TokenView`s, and caches them."""

from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Protocol

import torch
from PIL import Image
from torch import Tensor

from slotrae.data.images.reader import compute_grid, resize_to_grid
from slotrae.data.types import Box, Grid
from slotrae.nn.features import FeatureSpace
from slotrae.nn.grouper import Grouper
from slotrae.runtime import devices
from slotrae.segmentation.geometry import get_box_size
from slotrae.segmentation.token_view import TokenView, center_tokens

_IMAGE_GRID_SIDE = 32
_CROP_GRID_SIDE = 18
_MAX_CACHED_CROPS = 16


class FeatureNetwork(Protocol):
    """The part of `SlotNetwork` that selection uses."""

    features: FeatureSpace
    grouper: Grouper

    @property
    def device(self) -> torch.device: ...
    def extract_tokens(self, pixels: Tensor) -> Tensor: ...
    def use_precision(self) -> AbstractContextManager[Any]: ...


class ViewEncoder:
    """`tokens` (h, w, C) are those of the whole `image`, if they are already computed."""

    def __init__(self, network: FeatureNetwork, image: Image.Image, tokens: Tensor | None) -> None:
        self._network, self._image, self._tokens = network, image, tokens
        self._window = (0, 0, *image.size)
        self._crops: dict[Box, TokenView] = {}

    def encode_image(self, fast: bool) -> TokenView:
        """Return the view of the whole image. With `fast`, the given tokens are used however coarse they are."""
        if self._tokens is not None and (fast or self._tokens[..., 0].numel() > _IMAGE_GRID_SIDE**2 / 2):
            return self._given_view
        return self._encoded_view

    def encode_crop(self, window: Box, fast: bool) -> TokenView:
        """Return the view of `window`. With `fast`, it is interpolated from the view of the whole image."""
        width, height = get_box_size(window)
        grid = compute_grid(width / height, _CROP_GRID_SIDE)
        if fast:
            return self.encode_image(fast).interpolate_window(window, grid)
        view = self._crops.pop(window, None) or self._build_view(window, self._extract_tokens(window, grid))
        self._crops = dict([*self._crops.items(), (window, view)][-_MAX_CACHED_CROPS:])
        return view

    @cached_property
    def _given_view(self) -> TokenView:
        assert self._tokens is not None
        view = self._build_view(self._window, self._tokens)
        if len(view.tokens) > 2 * _IMAGE_GRID_SIDE**2:  # clustering is quadratic in the token count
            return view.interpolate_window(self._window, compute_grid(view.grid[1] / view.grid[0], _IMAGE_GRID_SIDE))
        return view

    @cached_property
    def _encoded_view(self) -> TokenView:
        # The grid and the precision of `Scene.zoomed_features`, so that both give the same masks.
        rows, columns = compute_grid(self._image.width / self._image.height, _IMAGE_GRID_SIDE // 2)
        return self._build_view(self._window, self._extract_tokens(self._window, (2 * rows, 2 * columns)).half())

    def _extract_tokens(self, window: Box, grid: Grid) -> Tensor:
        pixels = resize_to_grid(self._image, grid, self._network.features.backbone.patch_size, window)
        with devices.autocast(self._network.device):
            return self._network.extract_tokens(pixels[None] / 255)[0]

    def _build_view(self, window: Box, tokens: Tensor) -> TokenView:
        network, grid = self._network, (tokens.shape[0], tokens.shape[1])
        tokens = tokens.flatten(0, 1).to(network.device, torch.float32)
        # Without the mean shift of `compute_cues`, which would absorb small objects.
        with network.use_precision():
            cues = (network.grouper.cue_network or network.grouper.compute_cues)(tokens[None], grid)[0]
        semantic = network.features.get_semantic_channels(tokens).cpu()
        return TokenView(self._image, window, grid, center_tokens(semantic), cues.float().cpu())
