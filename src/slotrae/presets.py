"""Named settings: the paper's, the default, the baselines', and a tiny one for tests."""

from typing import Any

from slotrae.config import ModelConfig, Settings, TrainingConfig
from slotrae.errors import SettingsError


def _add_prefix(group: str, **values: Any) -> dict[str, Any]:
    return {f"{group}.{name}": value for name, value in values.items()}


# The DiT family. The paper's 60M small model leaves no room for a 2048-wide head.
SIZES = {
    "S": _add_prefix("generator", width=384, depth=12, heads=6, repa_layer=4, head_width=1024),
    "B": _add_prefix("generator", width=768, depth=12, heads=12, repa_layer=4, head_width=2048),
    "L": _add_prefix("generator", width=1024, depth=24, heads=16, repa_layer=8, head_width=2048),
    "XL": _add_prefix("generator", width=1152, depth=28, heads=16, repa_layer=8, head_width=2048),
}

# The defaults in `config.py` are the paper's, so each preset lists where it departs from them.
_PAPER = {"features.backbone": "dinov3-base", "pixel_decoder.published": "raev2-dinov3-base"}

_SHORT_TRAINING = _add_prefix(
    "training", steps=5000, batch=32, optimizer="muon", rate=1.5e-3, weight_decay=0.05, warmup=0.04, decay="linear"
)

_STARTER = {
    "features.colour_cells": 2,
    **_add_prefix(
        "slots", width=256, start="clusters", last_step_gradient=True, anchor=20, cues=96, split=0.084, zoom=2
    ),
    **_add_prefix("slots", cue_centers=True, cue_sharpness=60, scorer=True, glimpse=12, glimpse_channels=10),
    **_add_prefix("generator", width=256, depth=4, heads=4, conditioning="cross-attention", repa_layer=0, head_width=0),
    **_add_prefix("diffusion", objective="flow", steps=2, shift=4.9, local_share=0.3),
    **_add_prefix("pixel_decoder", width=384, depth=5, channels=64),
    **_SHORT_TRAINING,
    **_add_prefix("training", views=4, tokens=64, count_spread=4, hole_share=0.3, anchor_weight=1, cue_scenes=4000),
    **_add_prefix("training", pixel_steps=0.66, pixel_batch=6, pixel_noise=0.5, polish_steps=0.3),
    **_add_prefix("training", perceptual_weight=1, adversarial_weight=0.02),
}

_SHARP = {
    **_STARTER,
    "slots.glimpse_depth": 2,
    **_add_prefix("generator", width=384, depth=6, heads=6),
    **_add_prefix("diffusion", steps=1),
    **_add_prefix("pixel_decoder", inpainting=True, depth=6),
    **_add_prefix("training", steps=12_000, rate=1e-3, warmup=0.015, cue_steps=0.05, pixel_steps=0, polish_steps=0),
    **_add_prefix("training", renderer_steps=1, pixel_batch=64, adversarial_weight=0.08, feature_weight=0.25),
}

_TINY = {
    **_STARTER,
    **_add_prefix("features", backbone="tiny", grid=8),
    **_add_prefix("slots", count=4, width=32, cues=16, split=0, zoom=1, glimpse=4, glimpse_channels=3),
    **_add_prefix("slots", cue_centers=False, cue_sharpness=20, scorer=False),
    **_add_prefix("generator", width=64, depth=2, heads=2, repa_layer=1),
    **_add_prefix("pixel_decoder", width=32, depth=1, channels=4),
    **_add_prefix("training", steps=300, batch=8, rate=1.5e-2, views=2, tokens=32, count_spread=1, pixel_batch=2),
    **_add_prefix("training", pixel_steps=0.4, polish_steps=0.1, perceptual_weight=0, adversarial_weight=0),
    "training.cue_scenes": 0,
}

_DINOSAUR = {"features.colour_cells": 2, "slots.width": 256, **_SHORT_TRAINING, "training.views": 4}
_NO_HEADS = _add_prefix("generator", repa_layer=0, head_width=0)

PRESETS: dict[str, dict[str, Any]] = {
    "starter": _STARTER,
    "sharp": _SHARP,
    "paper": _PAPER,
    "paper-small": {
        "slots.width": 128,
        **_add_prefix(
            "generator", width=192, depth=3, heads=3, repa_layer=1, head_width=448, head_depth=1, head_heads=7
        ),
        **_add_prefix("training", steps=3000, batch=32, rate=1e-3, views=4, tokens=32),
    },
    "tiny": _TINY,
    "dinosaur-mlp": {
        **_DINOSAUR,
        **_NO_HEADS,
        **_add_prefix("generator", kind="mlp", width=768, depth=3, heads=1),
        "training.tokens": 64,
    },
    "dinosaur-transformer": {
        **_DINOSAUR,
        **_NO_HEADS,
        **_add_prefix("generator", kind="autoregressive", width=256, depth=4, heads=4),
    },
    "slot-attention": {
        **_add_prefix("features", backbone="none", grid=32, colour_cells=4),
        **_add_prefix("slots", width=64, encoder="cnn"),
        **_NO_HEADS,
        **_add_prefix("generator", kind="broadcast", width=64, depth=3, heads=1),
        **_SHORT_TRAINING,
        "training.views": 4,
    },
}


def get_preset(name: str) -> Settings:
    """Look up a preset.

    Args:
        name: A key of `PRESETS`, such as `starter` or `paper`.

    Returns:
        Its validated model and training settings.

    Raises:
        SettingsError: If `name` is unknown.
    """
    if name not in PRESETS:
        raise SettingsError(f"there is no preset {name!r}; expected one of {', '.join(PRESETS)}")
    return Settings(ModelConfig(), TrainingConfig()).with_overrides(PRESETS[name])


def expand_size(changes: dict[str, Any]) -> dict[str, Any]:
    """Replace the shorthand `generator.size` by the settings that it stands for."""
    remaining = dict(changes)
    if (size := remaining.pop("generator.size", None)) is None:
        return remaining
    if size not in SIZES:
        raise SettingsError(f"there is no generator.size {size!r}; expected one of {', '.join(SIZES)}")
    return SIZES[size] | remaining
