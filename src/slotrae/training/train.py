"""`train`: images in, a complete model out. The same call resumes an interrupted run."""

import logging
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from slotrae.config import Settings, TrainingConfig
from slotrae.data import training_images
from slotrae.data.augmentation import AugmentedViews
from slotrae.data.training_images import TrainingData, TrainingImage, compute_dataset_fingerprint, compute_image_digests
from slotrae.errors import SettingsError, TrainingError
from slotrae.hub import storage
from slotrae.model import SlotRAE
from slotrae.nn.custom import BackboneProtocol, GrouperProtocol
from slotrae.nn.published_decoder import PublishedDecoder
from slotrae.runtime import devices
from slotrae.runtime.files import PathArgument
from slotrae.runtime.output_policy import check_output_directory
from slotrae.training import distributed
from slotrae.training.cache_directory import CacheDirectory, delete_run_caches
from slotrae.training.cue_task import CueTask, SceneCueTask
from slotrae.training.custom_modules import CustomModules
from slotrae.training.distributed import broadcast_from_main
from slotrae.training.error_handling import translate_system_errors
from slotrae.training.feature_loader import FeatureLoader
from slotrae.training.loop import TrainingTask
from slotrae.training.pixel_tasks import PixelTask, PolishTask, load_perceptual_network
from slotrae.training.plan import TrainingPlan, compile_run, make_plan
from slotrae.training.renderer_task import RendererTask
from slotrae.training.run_directory import RunDirectory, RunRecord
from slotrae.training.scorer_task import ScorerTask
from slotrae.training.settings import (
    ADDABLE_MODULES,
    adapt_cue_steps,
    choose_renderer_settings,
    format_settings,
    resolve_settings,
    select_stages,
)
from slotrae.training.slot_task import SlotTask
from slotrae.training.stages import run_stages
from slotrae.training.tensorboard_logger import TensorBoardLogger, check_tensorboard_installed
from slotrae.version import __version__

log = logging.getLogger(__name__)

_GROUPER_PREFIXES = ("features.", "grouper.", "scorer.")


class _InitialModel(NamedTuple):
    directory: Path
    grouper_only: bool  # for `init_grouper`

    @property
    def weights_path(self) -> Path:
        return self.directory / storage.WEIGHTS_FILE


class _Job(NamedTuple):
    """The arguments of `train`, validated and resolved."""

    images: Sequence[TrainingImage]
    settings: Settings
    overrides: dict[str, Any]  # the settings that the caller gave explicitly
    cue_steps: float  # before `adapt_cue_steps`; the model records it, since a later `init` inherits it
    initial: _InitialModel | None
    modules: CustomModules
    minutes: float | None
    cache: PathArgument | None
    device: torch.device
    tensorboard: bool
    start_time: float


def train(
    data: TrainingData,
    out: PathArgument,
    *,
    preset: str | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    init: storage.ModelSource = None,
    init_grouper: storage.ModelSource = None,
    settings: Mapping[str, Any] | None = None,
    cache: PathArgument | None = None,
    device: str | torch.device | None = None,
    tensorboard: bool = False,
    backbone: BackboneProtocol | None = None,
    grouper: GrouperProtocol | None = None,
) -> SlotRAE:
    """Train a model on unlabelled images. Repeating the call resumes the run, or returns its finished model.

    Under `torchrun`, every process makes the same call.

    Args:
        data: A directory of images; a list of image files or directories; WebDataset shards (one, a directory of
            them, or a brace pattern); or a map-style data set, such as a PyTorch or Hugging Face one. A sample is an
            image, a tuple that starts with one, or a mapping with an `image` column; its other fields are ignored.
            A data set must be deterministic and not normalised: `train` applies its own seeded crops and flips.
            Images that cannot be decoded are logged and skipped.
        out: The directory for the model, the checkpoint and the log.
        preset: A name in `presets.PRESETS`; by default `starter` or, with `init`, that model's own settings.
        steps: Steps of the slots stage; each other stage takes a multiple of it. By default the preset's.
        minutes: A time budget in place of `steps`, converted once into a step count.
        seed: The seed of the initial weights, the order of the images and the noise. By default the preset's.
        init: A model whose architecture and weights to start from: `starter`, a directory or a hub id.
        init_grouper: A model whose feature statistics and grouper to keep, in place of `init`. Only the renderer stage
            then runs, with a new generator and pixel decoder.
        settings: Overrides of the preset by dotted name, such as `{"training.batch": 16}`.
        cache: A directory that keeps backbone features for other runs. By default they are deleted at the end.
        device: The device to train on; by default the best available one.
        tensorboard: Also log to `out/tensorboard`. It may be turned on or off when resuming.
        backbone: A custom backbone, which replaces `features.backbone`. It is frozen and never saved, so pass it again,
            with the same weights, to resume and to `SlotRAE.from_pretrained`.
        grouper: A custom grouping module, which replaces clustering and Slot Attention. It is trained in place from its
            current weights, and saved with the model. To resume, pass a new instance of the same architecture.

    Returns:
        The trained model, in evaluation mode.

    Raises:
        SettingsError: An argument or setting is invalid, or conflicts with the weights of `init`.
        DataError: `data` has no readable image, is an iterable-only data set, or returns different images on two reads.
        TrainingError: `out` holds a run with other settings or images, the loss is not finite, or the memory or the
            disk is full. The last checkpoint is kept.
        KeyboardInterrupt: On Ctrl-C or SIGTERM, after saving a checkpoint.
    """
    start_time = time.monotonic()
    if minutes is not None and steps is not None:
        raise SettingsError(f"steps={steps} and minutes={minutes} exclude each other; expected either steps or minutes")
    if minutes is not None and not 0 < minutes < 1e6:
        raise SettingsError(f"minutes={minutes} is out of range; expected a positive number of minutes below 1e6")
    if init is not None and init_grouper is not None:
        raise SettingsError(f"init={init} and init_grouper={init_grouper} exclude each other; expected one of them")
    if tensorboard:
        check_tensorboard_installed()
    if cache is not None:
        check_output_directory(cache)
    shorthands = {"training.steps": steps, "training.seed": seed}
    overrides = dict(settings or {}) | {name: value for name, value in shorthands.items() if value is not None}
    device, modules = distributed.init_process_group(device), CustomModules(backbone, grouper)

    if init_grouper is None:
        initial = None if init is None else _InitialModel(storage.resolve_model_directory(init), grouper_only=False)
        resolved = resolve_settings(preset, initial.directory if initial else None, overrides, modules)
    else:
        initial = _InitialModel(storage.resolve_model_directory(init_grouper), grouper_only=True)
        resolved = choose_renderer_settings(preset, initial.directory, overrides, modules)
    images, cue_steps = training_images.find_training_images(data), resolved.training.cue_steps
    if initial and not initial.grouper_only and "training.cue_steps" not in overrides:
        resolved = adapt_cue_steps(resolved, initial.directory, len(images))

    job = _Job(
        images, resolved, overrides, cue_steps, initial, modules, minutes, cache, device, tensorboard, start_time
    )
    run, inputs = RunDirectory(Path(out)), [initial.weights_path] if initial else []
    with translate_system_errors(), run.lock(inputs) if distributed.is_main_process() else nullcontext():
        return _run_job(job, run)


def build_tasks(
    model: SlotRAE, loader: FeatureLoader, config: TrainingConfig, tuning: bool = False
) -> list[TrainingTask]:
    tasks: list[TrainingTask] = [SlotTask(model, loader, config)]
    if model.config.slots.cues:
        cue_task = (SceneCueTask if config.cue_scenes else CueTask)(model, loader, config, tuning)
        tasks = [cue_task, *([ScorerTask(model, cue_task, config)] if model.scorer else []), *tasks]
    if isinstance(model.pixel_decoder, PublishedDecoder):
        model.pixel_decoder.load(model.device)  # fail now, not at the first preview
        return tasks
    lpips = load_perceptual_network(config, model.device)
    polish = [PolishTask(model, loader, config, lpips)] if config.polish_steps else []
    renderer = [RendererTask(model, loader, config, lpips)] if config.renderer_steps else []
    return [PixelTask(model, loader, config, lpips), *tasks, *polish, *renderer]


def _run_job(job: _Job, run: RunDirectory) -> SlotRAE:
    request, digests = _build_request(job)
    record = broadcast_from_main(lambda: run.read_resumable_record(request, job.overrides.keys()))
    if record and broadcast_from_main(run.is_finished):
        broadcast_from_main(lambda: _clean_up_finished_run(job, run))
        return SlotRAE.from_pretrained(run.directory, job.device, **job.modules._asdict())
    if record:
        defaults = {name: value for name, value in record.get_unknown_settings().items() if name not in job.overrides}
        job = job._replace(settings=job.settings.with_overrides(defaults))
    if distributed.is_main_process():
        log.info("settings:\n%s", format_settings(job.settings))

    skipped = record.skipped if record else _find_unreadable_indices(job.images, digests)
    loader, tasks = _build_loader_and_tasks(job, _build_views(job, run, digests, skipped))
    cache_directory, capacity = _prepare_cache(job, run, loader)
    model, config = loader.model, job.settings.training
    if record:
        record.check_plan([task.name for task in tasks], config.views)
        plan = record.plan
        cache_directory.check_fits(plan.views * loader.get_bytes_per_view(), capacity)
        if plan.compiled and model.device.type == "cuda":
            compile_run(tasks, loader)
    else:
        deadline = None if job.minutes is None else job.start_time + 60 * job.minutes
        plan = make_plan(tasks, loader, config, deadline, capacity)
        broadcast_from_main(lambda: run.write_record(RunRecord(request, skipped, plan)))
    if distributed.is_main_process():
        log.info("steps: %s; images: %d; cached views: %d", plan.steps, len(loader.views), plan.views)

    model.provenance = _build_provenance(job, plan, len(loader.views), request["init"])
    run_stages(plan, tasks, loader, run, cache_directory.path, config, job.start_time, not job.initial, job.tensorboard)
    broadcast_from_main(lambda: delete_run_caches(run.directory, job.cache))
    return model.eval()


def _build_request(job: _Job) -> tuple[dict[str, Any], list[bytes]]:
    """The values that must match for a run to resume, and the digest of each image."""
    summary = (job.settings, len(job.images))
    if any(other != summary for other in distributed.all_gather(summary)):
        raise TrainingError("the processes differ in their settings or image count; expected the same in all of them")
    digests = distributed.map_distributed(
        partial(compute_image_digests, quiet=not distributed.is_main_process()), job.images
    )
    init = None
    if job.initial:
        weights_digest = compute_dataset_fingerprint(compute_image_digests([job.initial.weights_path]))
        init = f"{'grouper' if job.initial.grouper_only else 'weights'} with digest {weights_digest}"
    images = f"{len(digests)} files with digest {compute_dataset_fingerprint(digests)}"
    request = job.settings.to_flat_dict() | {"minutes": job.minutes, "photos": images, "init": init}
    return request | job.modules.describe(), digests


def _clean_up_finished_run(job: _Job, run: RunDirectory) -> None:
    delete_run_caches(run.directory, job.cache)  # a kill just after the last checkpoint leaves them behind
    with TensorBoardLogger(run) if job.tensorboard else nullcontext():
        log.info("%s is already finished", run.directory)


def _find_unreadable_indices(images: Sequence[TrainingImage], digests: list[bytes]) -> list[int]:
    find_errors = partial(training_images.find_decode_errors, quiet=not distributed.is_main_process())
    errors = distributed.map_distributed(find_errors, list(zip(images, digests, strict=True)))
    return broadcast_from_main(lambda: training_images.report_unreadable_indices(errors))


def _build_views(job: _Job, run: RunDirectory, digests: list[bytes], skipped: list[int]) -> AugmentedViews:
    if not (indices := sorted(set(range(len(job.images))) - set(skipped))):
        raise TrainingError(f"the run.json in {run.directory} is corrupt (it skips every image); restore it")
    images = [job.images[index] for index in indices]
    return AugmentedViews(images, job.settings.model.features.grid, [digests[index] for index in indices])


def _build_loader_and_tasks(job: _Job, views: AugmentedViews) -> tuple[FeatureLoader, list[TrainingTask]]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(job.settings.training.seed)
        model = SlotRAE(job.settings.model, job.device, backbone=job.modules.backbone, grouper=job.modules.grouper)
        model.grouper.eval()  # see `prepare_custom_step`
        if job.initial:
            weights = storage.read_tensors(job.initial.weights_path)
            if job.initial.grouper_only:
                grouper_weights = {name: weights[name] for name in weights if name.startswith(_GROUPER_PREFIXES)}
                weights = model.get_weights() | grouper_weights
            prefixes = tuple(ADDABLE_MODULES.values())
            added = {name: weight for name, weight in model.get_weights().items() if name.startswith(prefixes)}
            model.load_weights(added | weights, job.initial.directory)
        loader = FeatureLoader(model, views)
        tasks = build_tasks(model, loader, job.settings.training, tuning=job.initial is not None)
    stages = select_stages(job.settings.training, [task.name for task in tasks])
    for task in tasks:
        is_frozen = job.initial and job.initial.grouper_only and isinstance(task, CueTask | ScorerTask | SlotTask)
        if is_frozen or task.name not in stages:
            task.step_fraction = 0
    return loader, tasks


def _prepare_cache(job: _Job, run: RunDirectory, loader: FeatureLoader) -> tuple[CacheDirectory, int]:
    """Delete the run's stale caches, and return the current one with its capacity in bytes."""
    key = broadcast_from_main(loader.compute_cache_key)
    directory = CacheDirectory(run.directory, job.cache, compute_dataset_fingerprint(loader.views.digests), key)
    broadcast_from_main(lambda: delete_run_caches(run.directory, job.cache, keep=directory.path))
    weight_bytes = sum(weight.nbytes for weight in loader.model.get_weights().values())
    return directory, broadcast_from_main(lambda: directory.measure_capacity(weight_bytes))


def _build_provenance(job: _Job, plan: TrainingPlan, image_count: int, init: str | None) -> dict[str, Any]:
    hardware, world_size = devices.get_hardware_name(job.device), distributed.get_world_size()
    # A later `init` inherits this as the length of its slots stage.
    steps = plan.steps["slots"] or plan.steps.get("renderer") or job.settings.training.steps
    return {
        "version": __version__,
        "photos": image_count,
        "training": asdict(replace(job.settings.training, steps=steps, cue_steps=job.cue_steps)),
        "init": init,
        "hardware": f"{hardware} x {world_size}" if world_size > 1 else hardware,
    }
