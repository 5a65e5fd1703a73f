"""The settings of a run: a preset or the model that it starts from, with the user's overrides."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from slotrae import presets
from slotrae.config import Settings, TrainingConfig, describe_differences, parse_record
from slotrae.errors import SettingsError
from slotrae.hub import storage
from slotrae.nn.backbone import compute_weights_digest, is_local_backbone
from slotrae.nn.custom import configure_custom_modules
from slotrae.training.custom_modules import CustomModules

log = logging.getLogger(__name__)

_MIN_IMAGES_TO_TUNE_CUES = 100
_NO_MODULES = CustomModules()
# The settings that add a module, which `init` may enable on a trained model, and the prefix of that module's weights.
ADDABLE_MODULES = {"slots.cue_centers": "grouper.cue_network.center_head.", "slots.scorer": "scorer."}
# The settings that `init_grouper` takes from the model, since the presets' values depend on the release.
_INHERITED_WITH_GROUPER = (
    "features.version",
    "slots.cue_centers",
    "slots.cue_sharpness",
    "slots.split",
    "slots.scorer",
)
# The settings that may change on a trained model, since no weight depends on them.
_CHANGEABLE = (
    "training.",
    "diffusion.steps",
    "diffusion.shift",
    "diffusion.local_share",
    "slots.count",
    "slots.iterations",
    "slots.anchor",
    "slots.cue_sharpness",
    "slots.split",
    "slots.zoom",
    "slots.last_step_gradient",
    "features.grid",
    "features.backbone_digest",
)


def resolve_settings(
    preset: str | None, init_directory: Path | None, overrides: Mapping[str, Any], modules: CustomModules = _NO_MODULES
) -> Settings:
    overrides = presets.expand_size(dict(overrides))
    if init_directory is None:
        return _apply_overrides(presets.get_preset(preset or "starter"), {"features.version": 2, **overrides}, modules)
    model, provenance = storage.read_config(init_directory)
    configure_custom_modules(model, *modules)  # raises if a module that the model records is missing or different
    recorded = provenance.get("training")
    training = parse_record(TrainingConfig, recorded) if recorded else presets.get_preset("starter").training
    stored = Settings(model, modules.configure_training(replace(training, stages="")))
    base = presets.get_preset(preset) if preset else stored
    settings = _apply_overrides(base, {"features.version": model.features.version, **overrides}, modules)
    fixed = {name: value for name, value in stored.to_flat_dict().items() if value or name not in ADDABLE_MODULES}
    if changed := _describe_conflicts(fixed, settings):
        raise SettingsError(f"{init_directory} was trained with other settings ({changed}); drop them or --init")
    return settings


def adapt_cue_steps(settings: Settings, init_directory: Path, image_count: int) -> Settings:
    """For fine-tuning `init_directory`: skip the cues stage if `image_count` is so low that it would overfit."""
    if settings.model.slots.cues and image_count < _MIN_IMAGES_TO_TUNE_CUES:
        log.info("%d images are too few to train the masks, so the cues stage is skipped", image_count)
        return settings.with_overrides({"training.cue_steps": 0})
    if settings.model.slots.cues and not settings.training.cue_steps:
        log.warning(
            "%s has training.cue_steps=0, so the masks are not trained; set it to 0.1 to train them", init_directory
        )
    return settings


def select_stages(config: TrainingConfig, available: list[str]) -> list[str]:
    """The stages that `training.stages` names, which must be among the `available` ones."""
    names = [name.strip() for name in config.stages.split(",")] if config.stages else available
    if not set(names) <= set(available):
        raise SettingsError(
            f"training.stages={config.stages} is invalid; expected some of {','.join(available)}, separated by commas"
        )
    return names


def format_settings(settings: Settings) -> str:
    """Every setting as `--set` takes it, one group on each line."""
    groups = groupby(settings.to_flat_dict().items(), lambda item: item[0].partition(".")[0])
    return "\n".join("  " + " ".join(f"{name}={value}" for name, value in items) for _, items in groups)


def choose_renderer_settings(
    preset: str | None, directory: Path, overrides: Mapping[str, Any], modules: CustomModules = _NO_MODULES
) -> Settings:
    """Settings for `init_grouper`: they must train a renderer on the features and slots of the model in `directory`."""
    config = storage.read_config(directory)[0]
    configure_custom_modules(config, *modules)
    stored = Settings(config, TrainingConfig()).to_flat_dict()
    inherited = {name: stored[name] for name in _INHERITED_WITH_GROUPER}
    settings = resolve_settings(preset, None, {**inherited, **overrides}, modules)
    if not settings.training.renderer_steps:
        raise SettingsError("init_grouper needs training.renderer_steps above 0; use it with the preset 'sharp'")
    if not stored["slots.glimpse_depth"]:  # its encoder starts at zero, so one can be added
        del stored["slots.glimpse_depth"]
    fixed = {name: value for name, value in stored.items() if name.startswith(("features.", "slots."))}
    if changed := _describe_conflicts(fixed, settings):
        raise SettingsError(
            f"the grouper in {directory} was trained with other settings ({changed}); drop those overrides"
        )
    return settings


def _apply_overrides(base: Settings, overrides: Mapping[str, Any], modules: CustomModules) -> Settings:
    # The modules come first, so that an override that conflicts with them is an error and is not replaced.
    settings = modules.configure(base).with_overrides(overrides)
    if changed := describe_differences(settings.to_flat_dict(), modules.configure(settings).to_flat_dict()):
        raise SettingsError(f"settings conflict with the custom backbone or grouper ({changed}); drop those overrides")
    return _pin_local_backbone(settings)


def _describe_conflicts(stored: Mapping[str, Any], settings: Settings) -> str:
    fixed = {name: value for name, value in stored.items() if not name.startswith(_CHANGEABLE)}
    return describe_differences(fixed, settings.to_flat_dict())


def _pin_local_backbone(settings: Settings) -> Settings:
    """Record a local backbone's absolute path and digest, so that the model later loads the same weights."""
    recipe = settings.model.features
    if not is_local_backbone(recipe.backbone) or recipe.backbone_digest:
        return settings
    directory = Path(recipe.backbone).resolve()
    return settings.with_overrides(
        {"features.backbone": str(directory), "features.backbone_digest": compute_weights_digest(directory)}
    )
