"""Seeded noise. It is drawn on the CPU, so that it is the same on every device."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import torch
from torch import Tensor

from slotrae.runtime import devices

_MAX_CACHED_DRAWS = 32  # for each seed; one draw takes about as long as a sampler step on a GPU


def create_noise_source(
    seed: int, shape: tuple[int, ...], device: torch.device, draw_count: int = 1
) -> Callable[[], Tensor]:
    """Return a function that gives the next of `draw_count` standard normal tensors, which are read-only.

    All rows along `shape[0]` are equal, so that an image's result does not depend on its batch.
    """
    get_draws = _get_cached_draws if draw_count <= _MAX_CACHED_DRAWS else _iter_draws
    draws = iter(get_draws(int(seed) % 2**63, shape[1:], device, draw_count))
    return lambda: next(draws).expand(shape)


def draw_random(
    sampler: Callable[..., Tensor], shape: tuple[int, ...], generator: torch.Generator | None, device: torch.device
) -> Tensor:
    """Draw with `sampler`, such as `torch.randn`, from a `generator` on any device or from the global one."""
    return sampler(shape, generator=generator, device=device if generator is None else generator.device).to(device)


def _iter_draws(seed: int, shape: tuple[int, ...], device: torch.device, count: int) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    return (devices.to_device(torch.randn(shape, generator=generator), device) for _ in range(count))


@lru_cache(maxsize=8)
@torch.inference_mode(False)  # a later caller may need gradients
def _get_cached_draws(seed: int, shape: tuple[int, ...], device: torch.device, count: int) -> tuple[Tensor, ...]:
    return tuple(_iter_draws(seed, shape, device, count))
