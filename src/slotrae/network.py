"""`SlotNetwork`: the networks of a model, and the differentiable tensor interface over them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from slotrae.config import MAX_SAMPLER_STEPS, MAX_SLOTS, ModelConfig, check_range
from slotrae.data.types import Grid
from slotrae.errors import ModelError, SettingsError
from slotrae.nn import diffusion, losses
from slotrae.nn.baselines import AutoregressiveDecoder, BroadcastDecoder
from slotrae.nn.clustering import LinkageTree, build_linkage_tree
from slotrae.nn.custom import CUSTOM, BackboneProtocol, GrouperProtocol, configure_custom_modules
from slotrae.nn.denoiser import Denoiser
from slotrae.nn.features import FeatureSpace, resize_pixels
from slotrae.nn.grouper import ClusterSeeds, Grouper, Grouping
from slotrae.nn.inpainting_decoder import InpaintingDecoder
from slotrae.nn.layers import coordinates
from slotrae.nn.pixel_decoder import PIXELS_PER_TOKEN, PixelDecoder
from slotrae.nn.published_decoder import PublishedDecoder
from slotrae.nn.scorer import InstanceScorer
from slotrae.runtime import compilation, devices, dtypes, packed_layers
from slotrae.runtime.downloads import AccessOptions
from slotrae.runtime.noise import create_noise_source, draw_random

_THIRD_PARTY_PREFIXES = ("features.backbone.", "pixel_decoder.network.")  # these weights are never saved


class Encoding(NamedTuple):
    """The result of `SlotRAE.forward`.

    Attributes:
        tokens: (B, h, w, C) standardised features.
        slots: (B, K, D) slot vectors.
        masks: (B, K, h, w), which sum to 1 over the slots. With `zoomed`, they are on its finer grid.
        valid: (B, K) booleans, False for padding. Valid slots come first.
    """

    tokens: Tensor
    slots: Tensor
    masks: Tensor
    valid: Tensor


class SlotNetwork(nn.Module):
    """The base class of `SlotRAE`: tensors in, tensors out."""

    def __init__(
        self,
        config: ModelConfig,
        device: devices.DeviceArgument = None,
        access: AccessOptions | None = None,
        *,
        backbone: BackboneProtocol | None = None,
        grouper: GrouperProtocol | None = None,
    ) -> None:
        """Build an untrained model around a pretrained backbone.

        Args:
            config: The architecture, such as `slotrae.presets.get_preset("starter").model`.
            device: By default the best one available.
            access: Options for downloading the backbone, such as `token`.
            backbone: A custom backbone, which replaces `features.backbone` and is frozen.
            grouper: A custom grouping module, which replaces clustering and Slot Attention.

        Raises:
            ModelError: The backbone cannot be loaded, or a custom module that `config` records is missing or different.
            SettingsError: `device` is unavailable, or a custom module does not follow its protocol.
        """
        super().__init__()
        self.config = config = configure_custom_modules(config, backbone, grouper)
        self.provenance: dict[str, Any] = {}
        self._unrounded_weights: dict[str, Tensor] = {}  # on the CPU; see `compile`
        device = devices.choose_device(device)
        self.features = FeatureSpace(config.features, access, backbone)
        width, semantic_width = self.features.width, self.features.backbone.width
        self.grouper = Grouper(config.slots, width, semantic_width, grouper)
        self.generator: Denoiser | AutoregressiveDecoder | BroadcastDecoder
        if config.generator.kind == "diffusion":
            self.generator = Denoiser(config.generator, config.slots, width)
        else:
            baseline = AutoregressiveDecoder if config.generator.kind == "autoregressive" else BroadcastDecoder
            self.generator = baseline(config.generator, self.grouper.slot_size, width)
        decoder_class = InpaintingDecoder if config.pixel_decoder.inpainting else PixelDecoder
        self.pixel_decoder: PixelDecoder | InpaintingDecoder | PublishedDecoder = (
            PublishedDecoder(config.pixel_decoder, config.features, semantic_width, self.features.restore, access)
            if config.pixel_decoder.published
            else decoder_class(config.pixel_decoder, width, config.features.colour_cells)
        )
        has_scorer = config.slots.scorer and config.slots.cues
        self.scorer = InstanceScorer(semantic_width or width) if has_scorer else None
        if backbone is None:
            packed_layers.optimize_backbone(self.features.backbone, device)
        self.to(device)

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.features.mean.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the tensor interface's results: float32, unless `to` has cast the model."""
        return self.features.mean.dtype

    @property
    def input_size(self) -> int:
        """The side in pixels to which `encode` resizes a square image."""
        return self.config.features.grid * self.features.backbone.patch_size

    @property
    def model_id(self) -> str:
        """A digest of the weights that compute slots. A `Scene` records it, and only that model renders it."""
        return self.grouper.compute_id()

    def extract_tokens(self, pixels: Tensor) -> Tensor:
        """Map pixels to tokens with the frozen backbone.

        Args:
            pixels: (B, 3, H, W) in 0..1. H and W are resized to the nearest multiples of the patch size.

        Returns:
            Standardised tokens (B, h, w, C), one for each patch.

        Raises:
            SettingsError: `pixels` has another shape, or an integer dtype.
        """
        _check_tensor("pixels", pixels, ("B", 3, "H", "W"))
        patch_size = self.features.backbone.patch_size
        grid = [max(1, round(side / patch_size)) for side in pixels.shape[2:]]
        pixels = resize_pixels(self._convert_input(pixels), [side * patch_size for side in grid])
        with self.use_precision():
            return self.features.standardise(self.features.extract(pixels)).unflatten(1, grid).to(self.dtype)

    def group_tokens(
        self,
        tokens: Tensor,
        slots: int | None = None,
        seed: int = 0,
        zoomed_tokens: Tensor | None = None,
        *,
        start: Tensor | None = None,
        build_tree: Callable[[Tensor, Grid], LinkageTree] = build_linkage_tree,
    ) -> Grouping:
        """Map tokens to slots.

        Args:
            tokens: (B, h, w, C).
            slots: The slot count K; by default the model's choice, padded to 16 where it depends on the image.
            seed: Seeds the starting slots where `slots.start="gaussian"`.
            zoomed_tokens: (B, z h, z w, C) of the same images, for an integer z. The masks are then on this grid.
            start: (B, K, `slots.width`) starting slots for Slot Attention, instead of the model's own.
            build_tree: Clusters the cues (B, N, E) of a grid, where `slots.start="clusters"`.

        Returns:
            A named tuple of `slots` (B, K, D), `masks` (B, K, h, w) and `valid` (B, K).

        Raises:
            SettingsError: A shape or `slots` is invalid.
        """
        config = self.config.slots
        _check_tensor("tokens", tokens, ("B", "h", "w", self.features.width))
        grid, zoom = (tokens.shape[1], tokens.shape[2]), _get_zoom(tokens, zoomed_tokens, config.start)
        mask_grid = (zoom * grid[0], zoom * grid[1])
        tokens, seeds, noise = self._convert_input(tokens).flatten(1, 2), None, None
        count, split = self._choose_slot_count(slots, mask_grid)
        with self.use_precision():
            if config.start == "clusters":
                clustered = tokens if zoomed_tokens is None else self._convert_input(zoomed_tokens).flatten(1, 2)
                seeds = self.grouper.cluster_tokens(clustered, mask_grid, count, split, build_tree)
                count = seeds.members.shape[1]
            elif config.start == "gaussian" and start is None:
                noise = create_noise_source(seed, (len(tokens), count, config.width), self.device)()
            valid = tokens.new_ones(len(tokens), count, dtype=torch.bool)
            if seeds is None or zoomed_tokens is None:
                vectors, masks, valid = self.grouper(tokens, grid, valid, noise, seeds, start=start)
            else:
                vectors, _, valid = self.grouper(
                    tokens, grid, valid, None, seeds.downsample(mask_grid, zoom), None, start
                )
                masks = seeds.masks
        return Grouping(vectors.to(self.dtype), masks.unflatten(2, mask_grid).to(self.dtype), valid)

    def group_regions(self, tokens: Tensor, members: Tensor, visible: Tensor | None = None) -> Grouping:
        """Map tokens to one slot for each given region, which seeds Slot Attention.

        Args:
            tokens: (B, h, w, C).
            members: (B, K, h, w), the fraction of each token that each region covers.
            visible: (B, h, w) booleans: the tokens that the slots may read; by default all.

        Returns:
            As for `group_tokens`. A region without a visible token is not `valid`, and its slot is undefined.

        Raises:
            SettingsError: A shape is invalid.
        """
        _check_tensor("tokens", tokens, ("B", "h", "w", self.features.width))
        config, grouper, grid = self.config.slots, self.grouper, (tokens.shape[1], tokens.shape[2])
        _check_tensor("members", members, (len(tokens), "K", *grid))
        tokens, members = self._convert_input(tokens).flatten(1, 2), self._convert_input(members).flatten(2)
        visible = None if visible is None else visible.to(self.device).flatten(1)
        readable = members if visible is None else members * visible[:, None]  # (B, K, N)
        valid, masks = readable.sum(-1) > 0, F.normalize(members, p=1, dim=1)
        with self.use_precision():
            if config.start == "clusters":
                vectors, masks, _ = grouper(tokens, grid, valid, None, ClusterSeeds.from_members(members), visible)
            elif config.start == CUSTOM:  # it takes no seeds, so each region gets the slot that overlaps it most
                own = grouper.attend(tokens, grid, valid.new_ones(len(tokens), config.count))
                nearest = (readable @ own.masks.mT.to(readable)).argmax(-1, keepdim=True)  # (B, K, 1)
                vectors = grouper.add_glimpse(own.slots.take_along_dim(nearest, 1), masks, tokens, grid, visible)
            else:  # these models were trained without a prior, so only a hard one binds a slot to its region
                start = grouper.start_mean.mean(0).expand(*valid.shape, -1).to(tokens)
                vectors, masks, _ = grouper(tokens, grid, valid, None, ClusterSeeds(members, masks), visible, start)
        return Grouping(vectors.to(self.dtype), masks.unflatten(2, grid).to(self.dtype), valid)

    def generate_tokens(
        self,
        slots: Tensor,
        grid: Grid,
        valid: Tensor | None = None,
        steps: int | None = None,
        seed: int = 0,
        *,
        known: Tensor | None = None,
        free: Tensor | None = None,
    ) -> Tensor:
        """Map slots to tokens. Gradients flow through every sampler step.

        Args:
            slots: (B, K, D).
            grid: The (h, w) to generate.
            valid: (B, K) booleans, False for padding; by default all True.
            steps: Sampler steps; by default `diffusion.steps`.
            seed: Seeds the noise, which is the same for each image and on each device.
            known: (B, h, w, C) tokens to keep outside `free`.
            free: (B, h, w) booleans: the tokens to generate. It needs `known`.

        Returns:
            Tokens (B, h, w, C).

        Raises:
            SettingsError: A shape or `steps` is invalid.
        """
        config = self.config.diffusion
        _check_tensor("slots", slots, ("B", "K", self.grouper.slot_size))
        steps = check_range("steps", config.steps if steps is None else steps, MAX_SAMPLER_STEPS)
        slots = self._convert_input(slots)
        valid = slots.new_ones(slots.shape[:2], dtype=torch.bool) if valid is None else valid.to(self.device)
        if known is not None and free is not None:
            known, free = self._convert_input(known).flatten(1, 2), free.to(self.device).flatten(1)
        elif known is not None or free is not None:
            raise SettingsError(f"{'known' if known is None else 'free'}=None is invalid; expected both known and free")
        coords = coordinates(grid, self.device).expand(len(slots), -1, -1)  # (B, N, 2)
        with self.use_precision():
            if isinstance(denoiser := self.generator, Denoiser):
                context = denoiser.read(slots, valid, coords)
                shape, draw_count = (*coords.shape[:2], self.features.width), diffusion.count_noise_draws(config, steps)
                draw_noise = create_noise_source(seed, shape, self.device, draw_count)
                # With local_share=0 the denoiser never saw clean tokens, so it generates all and `free` is cut out.
                held = (known, free) if config.local_share else (None, None)
                tokens = diffusion.sample_tokens(
                    config, lambda x, t: denoiser(x, t, context)[0], draw_noise, steps, *held
                )
            else:
                tokens = self.generator(slots, valid, coords, grid)
        if known is not None and free is not None:
            tokens = torch.where(free[..., None], tokens, known)
        return tokens.unflatten(1, grid).to(self.dtype)

    def decode_tokens(
        self,
        tokens: Tensor,
        size: tuple[int, int] | None = None,
        seed: int = 0,
        *,
        context: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Map tokens to pixels. Only an inpainting decoder uses `seed` and `context`.

        Args:
            tokens: (B, h, w, C).
            size: The (H, W) of the result; by default (16 h, 16 w).
            seed: Seeds the texture.
            context: Pixels (B, 3, 16 h, 16 w), and a hole (B, 1, 16 h, 16 w) that is 1 where they must not be read.

        Returns:
            Pixels (B, 3, H, W), nominally in 0..1. They are not clamped, so that every pixel has a gradient.

        Raises:
            SettingsError: `tokens` has another shape.
        """
        _check_tensor("tokens", tokens, ("B", "h", "w", self.features.width))
        tokens, options = self._convert_input(tokens), {}
        if isinstance(self.pixel_decoder, InpaintingDecoder):
            shape = (len(tokens), 1, *(side * PIXELS_PER_TOKEN for side in tokens.shape[1:3]))
            options["noise"] = create_noise_source(seed, shape, self.device)()
            if context is not None:
                options["pixels"], options["hole"] = map(self._convert_input, context)
        with self.use_precision():
            pixels = self._convert_input(self.pixel_decoder(tokens, **options))
        return resize_pixels(pixels, size or pixels.shape[2:]).to(self.dtype)

    def compute_losses(
        self,
        tokens: Tensor,
        slots: int | None = None,
        *,
        repa_weight: float = 0.5,
        anchor_weight: float = 1.0,
        generator: torch.Generator | None = None,
    ) -> dict[str, Tensor]:
        """Compute the training loss of the grouper and the generator (equation 5), with new noise at each call.

        Args:
            tokens: (B, h, w, C), from `extract_tokens`.
            slots: The slot count K; by default the model's choice.
            repa_weight: The weight of the `repa` term, for a denoiser with a REPA head.
            anchor_weight: The weight of the `anchor` term, which keeps masks near the clusters if `slots.anchor` > 0.
            generator: The source of the noise; by default PyTorch's global one.

        Returns:
            Weighted scalars, whose sum is the loss: `diffusion` (`reconstruction` for a baseline), `repa` and `anchor`.

        Raises:
            SettingsError: The shape of `tokens`, or `slots`, is invalid.
        """
        config, device = self.config, self.device
        _check_tensor("tokens", tokens, ("B", "h", "w", self.features.width))
        batch_size, grid = len(tokens), (tokens.shape[1], tokens.shape[2])
        tokens, seeds, start_noise = self._convert_input(tokens).flatten(1, 2), None, None
        count, split = self._choose_slot_count(slots, grid)
        t = diffusion.compute_training_times(
            config.diffusion, draw_random(torch.rand, (batch_size, 1), generator, device)
        )
        noise = draw_random(torch.randn, tokens.shape, generator, device)
        coords = coordinates(grid, device).expand(batch_size, -1, -1)
        with self.use_precision():
            if config.slots.start == "clusters":
                with torch.no_grad():  # the cue network has a loss of its own
                    seeds = self.grouper.cluster_tokens(tokens, grid, count, split)
                count = seeds.members.shape[1]
            elif config.slots.start == "gaussian":
                start_noise = draw_random(torch.randn, (batch_size, count, config.slots.width), generator, device)
            valid = tokens.new_ones(batch_size, count, dtype=torch.bool)
            vectors, masks, valid = self.grouper(tokens, grid, valid, start_noise, seeds)
            terms = losses.compute_generator_losses(
                self.generator, config.diffusion, vectors, valid, tokens, coords, grid, noise, t, repa_weight
            )
        if seeds is not None and config.slots.anchor:
            terms["anchor"] = anchor_weight * losses.compute_anchor_loss(masks, seeds.masks)
        return terms

    def use_precision(self) -> AbstractContextManager[Any]:
        """Return the context in which to call a submodule directly, after a cast or `compile` has changed its dtype."""
        if self.dtype != torch.float32:
            return dtypes.use_weight_dtype(self.device, self.dtype)
        return devices.autocast(self.device) if self._unrounded_weights else nullcontext()

    def compile(self) -> None:
        """Optimise the model for many calls on a GPU. The first call is slow, and the model can no longer train."""
        decoder = self.pixel_decoder
        rendering_modules = [
            self.generator,
            decoder.load(self.device) if isinstance(decoder, PublishedDecoder) else decoder,
        ]
        unrounded = self.get_weights()
        for module in rendering_modules if self.dtype == torch.float32 else ():
            packed_layers.cast_to_compute_dtype(module, self.device)
        rounded = self.state_dict()
        self._unrounded_weights = {name: t.cpu() for name, t in unrounded.items() if t.dtype != rounded[name].dtype}
        # A custom module may synchronise with the host, which a CUDA graph cannot record.
        backbones = [] if self.config.features.backbone == CUSTOM else [self.features.backbone]
        groupers = [] if self.config.slots.start == CUSTOM else [self.grouper]
        for part in (*backbones, *groupers, *rendering_modules):
            compilation.compile_with_cuda_graphs(part)

    def get_weights(self) -> dict[str, Tensor]:
        """Return the tensors that `save_pretrained` writes, without the rounding that `compile` applies."""
        weights = {name: t for name, t in self.state_dict().items() if not name.startswith(_THIRD_PARTY_PREFIXES)}
        for name, unrounded in self._unrounded_weights.items():
            if torch.equal(unrounded.to(weights[name]), weights[name]):  # otherwise the weight was replaced since
                weights[name] = unrounded.to(weights[name].device)
        return weights

    def load_weights(self, weights: dict[str, Tensor], source: Path) -> None:
        """Load what `get_weights` returned, or raise a `ModelError` that names `source` if any tensor does not fit."""
        expected, actual = (
            {name: tuple(t.shape) for name, t in each.items()} for each in (self.get_weights(), weights)
        )
        if expected != actual:
            name = min(name for name, _ in expected.items() ^ actual.items())
            raise ModelError(
                f"the weights in {source} do not fit the settings at {name}: "
                f"found {actual.get(name, 'no tensor')}, expected {expected.get(name, 'no tensor')}"
            )
        self.load_state_dict(weights, strict=False)

    def _choose_slot_count(self, slots: int | None, grid: Grid) -> tuple[int, float]:
        """Return the slot count, and the `slots.split` that overrides it for each image if above 0."""
        config = self.config.slots
        count = config.count if slots is None else check_range("slots", slots, MAX_SLOTS)
        if config.start == "learned" and count != config.count:
            raise SettingsError(f"slots={slots} is invalid for slots.start='learned'; expected {config.count} or None")
        return min(count, grid[0] * grid[1]), config.split if slots is None else 0.0

    def _convert_input(self, tensor: Tensor) -> Tensor:
        """At least float32, since the modules compute statistics and coordinates outside autocast."""
        return tensor.to(self.device, torch.promote_types(self.dtype, torch.float32))


def _check_tensor(name: str, tensor: Tensor, expected: tuple[int | str, ...]) -> None:
    """In `expected`, a string stands for any size above 0."""
    is_valid = tensor.ndim == len(expected) and all(
        actual > 0 if isinstance(size, str) else actual == size
        for actual, size in zip(tensor.shape, expected, strict=True)
    )
    if not (is_valid and tensor.is_floating_point()):
        raise SettingsError(
            f"{name} has shape {tuple(tensor.shape)} and dtype {tensor.dtype}; "
            f"expected ({', '.join(map(str, expected))}) and a floating-point dtype"
        )


def _get_zoom(tokens: Tensor, zoomed_tokens: Tensor | None, start: str) -> int:
    if zoomed_tokens is None:
        return 1
    if start != "clusters":
        raise SettingsError(f"a zoomed input is invalid for slots.start={start!r}; expected None")
    batch_size, rows, columns, width = tokens.shape
    zoom = zoomed_tokens.shape[1] // rows
    if zoomed_tokens.shape != (batch_size, zoom * rows, zoom * columns, width):
        raise SettingsError(
            f"the zoomed tokens have shape {tuple(zoomed_tokens.shape)}; "
            f"expected an integer upscaling of the tokens' grid in {tuple(tokens.shape)}"
        )
    return zoom
