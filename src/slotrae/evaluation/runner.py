"""`evaluate`: selects the images, loads the model, runs the tasks and builds the result."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from operator import index
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from slotrae.data.annotations import Conventions
from slotrae.data.datasets import MapDataset
from slotrae.errors import SettingsError
from slotrae.evaluation.comparison import check_comparable, compare
from slotrae.evaluation.context import EvaluationContext, TaskResult
from slotrae.evaluation.discovery import evaluate_discovery
from slotrae.evaluation.edits import evaluate_edits
from slotrae.evaluation.efficiency import evaluate_efficiency
from slotrae.evaluation.image_metrics import IMAGE_METRICS
from slotrae.evaluation.instances import evaluate_instances
from slotrae.evaluation.models import EvaluatedModel, list_model_paths, load_evaluated_model
from slotrae.evaluation.prompted_selection import evaluate_selection
from slotrae.evaluation.protocols import get_protocol
from slotrae.evaluation.reconstruction import evaluate_reconstruction
from slotrae.evaluation.report import check_report_path, write_report
from slotrae.evaluation.request import EvaluationRequest
from slotrae.evaluation.result import Result
from slotrae.evaluation.saved_instances import SavedInstances
from slotrae.evaluation.saved_predictions import SavedMasks, SavedReconstructions
from slotrae.evaluation.selection import ImageSelection, select_images
from slotrae.evaluation.statistics import compute_bootstrap_interval
from slotrae.evaluation.tables import (
    DISCOVERY_METRICS,
    EDIT_METRICS,
    INSTANCE_IMAGE_METRICS,
    OBJECT_GROUP_METRICS,
    RECONSTRUCTION_METRICS,
    SELECTION_METRICS,
)
from slotrae.model import SlotRAE
from slotrae.runtime.devices import choose_device
from slotrae.version import __version__

logger = logging.getLogger(__name__)


def evaluate(
    data: str | Path | MapDataset,
    model: str | Path | SlotRAE | None = None,
    *,
    tasks: str | Sequence[str] | None = None,
    protocol: str = "oclf",
    keep_crowds: bool = False,
    label_255: str | None = None,
    mask_orientation: str | None = None,
    masks: str | Path | None = None,
    reconstructions: str | Path | None = None,
    instances: str | Path | None = None,
    covers: str | None = None,
    image_metrics: Sequence[str] = IMAGE_METRICS,
    half: str | None = None,
    limit: int | None = None,
    cases: int | None = None,
    selector: str | None = None,
    slots: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    backbone: str | None = None,
    device: str | torch.device | None = None,
    against: Result | str | Path | None = None,
    report: str | Path | None = None,
) -> Result:
    """Score a model, or saved predictions, on a data set.

    A sample of a map-style data set, such as a PyTorch or Hugging Face one, is an image, a tuple `(image, target)`,
    or a mapping with an "image" column. Images are PIL images, paths, or unnormalised arrays or tensors.
    Tasks that need ground truth read it from `target`, or from one of the keys "label_map", "masks",
    "mask", "annotation" and "segmentation" of the sample or of `target`. It has the image's size, and is either:

    - a label map (H, W) or (1, H, W) of integers, or an image or file of one, where 0 is background; or
    - instance masks (M, H, W) of 0 and 1, or a list of M binary masks. The optional keys "labels" and "iscrowd"
      hold (M,) class ids and crowd flags.

    A sample's name is its index: in `per_image`, for `half`, and for saved predictions such as `0.png`.

    Args:
        data: The path of COCO, PASCAL VOC, a labelling tool's COCO export or a label-map directory; or a map-style
            data set. Reconstruction and efficiency need no annotations.
        model: A `SlotRAE`, its directory or hub id, "kmeans" or "linkage". Default: the starter model.
        tasks: Any of "discovery", "reconstruction", "efficiency", "probe", "edits", "selection" and "instances".
            Default: discovery, or whatever the saved predictions are for.
        protocol: "oclf", "spot", "slotdiffusion" or "coda".
        keep_crowds: Score crowd annotations as objects.
        label_255: What 255 means in a label map: "object" or "ignore". Required if a map has it beside other
            labels.
        mask_orientation: Whether masks were drawn after ("upright") or before ("stored") an image's EXIF rotation.
            Required if their size does not show it.
        masks: A directory of saved masks, scored in place of the model's.
        reconstructions: A directory of saved images, scored in place of the model's.
        instances: A COCO results file, or a COCO file with scores, scored in place of the model's instances.
        covers: What saved predictions show: "photo" or "crop". Without it they must have the image's own size.
        image_metrics: Any of "psnr", "ssim", "lpips", "resnet" and "fid" (which includes KID).
        half: "a" or "b", to score one fixed half of the set.
        limit: Score only the first `limit` images.
        cases: How many objects the edits task tries, one per image. Default: 100.
        selector: What the selection task scores: "label-free" (the default), or "sam2", which is supervised.
        slots: Slots per image. Default: 6 on VOC, otherwise the model's own count.
        steps: Sampler steps. Default: the model's own.
        seed: Seed of the starting slots and of the sampler's noise.
        backbone: The features that "kmeans" and "linkage" cluster.
        device: The device for the model; a `SlotRAE` that is passed in stays where it is.
        against: An earlier result, or its file, to run a paired test against.
        report: Where to write a self-contained HTML page.

    Returns:
        The scores, their 95% intervals, the settings and the per-image scores.

    Raises:
        SettingsError: An argument is invalid, or contradicts another.
        DataError: The data, saved predictions or `against` are missing, ambiguous or inconsistent.
        ModelError: The model or the detector cannot be loaded, or the model's output is not finite.
        OutputError: `report` cannot be written.
    """
    counts = (limit, cases, slots, steps)
    limit, cases, slots, steps = (None if count is None else index(count) for count in counts)  # from NumPy
    seed = index(seed)
    if tasks is None:
        saved = {"discovery": masks, "reconstruction": reconstructions, "instances": instances}
        tasks = [task for task, path in saved.items() if path] or ["discovery"]
    request = EvaluationRequest(
        model=model,
        tasks=[tasks] if isinstance(tasks, str) else list(tasks),
        masks=_to_optional_path(masks),
        reconstructions=_to_optional_path(reconstructions),
        instances=_to_optional_path(instances),
        covers=covers,
        image_metrics=image_metrics,
        half=half,
        limit=limit,
        slots=slots,
        steps=steps,
        seed=seed,
        backbone=backbone,
        cases=cases,
        selector=selector,
        conventions=Conventions(label_255, mask_orientation),
    )
    scoring_protocol = get_protocol(protocol, keep_crowds)
    selection = select_images(data, request.needs_annotations, half, limit, request.conventions)
    saved_masks = SavedMasks(request.masks, covers) if request.masks else None
    saved_reconstructions = SavedReconstructions(request.reconstructions, covers) if request.reconstructions else None
    saved_instances = SavedInstances(request.instances) if request.instances else None
    if saved_instances:
        saved_instances.check_coverage(selection.items)
    baseline = Result.load(against) if isinstance(against, str | Path) else against
    if baseline is not None:
        check_comparable(
            baseline, [item.name for item in selection.items], scoring_protocol.name if request.scores_masks else None
        )

    if report is not None:
        against_file = None if isinstance(against, Result) else against
        predictions = (masks, reconstructions, instances)
        inputs = [*selection.input_files, *predictions, against_file, *list_model_paths(model, backbone)]
        check_report_path(Path(report), inputs)

    device = model.device if isinstance(model, SlotRAE) else choose_device(device)
    evaluated = load_evaluated_model(model, backbone, device) if request.model_tasks else None
    if report is not None and evaluated and isinstance(evaluated.model, SlotRAE):  # its config names further files
        check_report_path(Path(report), list_model_paths(evaluated.model, backbone))
    if steps and evaluated and evaluated.steps is None:
        raise SettingsError(f"{evaluated.name} has no sampler; drop --steps")
    fixed_count = bool(request.model_tasks - {"edits", "selection", "instances"})
    context = EvaluationContext(
        items=selection.items,
        protocol=scoring_protocol,
        tasks=request.tasks,
        image_metrics=image_metrics,
        masks=saved_masks,
        reconstructions=saved_reconstructions,
        slots=(slots or selection.default_slot_count or evaluated.slots) if evaluated and fixed_count else slots,
        steps=(steps or evaluated.steps) if evaluated and request.runs_sampler else None,
        seed=seed,
        include_examples=report is not None,
        requested_slots=slots,
        cases=cases,
        selector=selector,
        instances=saved_instances,
    )
    task_result = _run_tasks(context, evaluated, selection, device)

    result = _build_result(
        task_result,
        request,
        _collect_settings(request, selection, context, evaluated, task_result) | {"device": str(device)},
    )
    if baseline is not None:
        tests = {metric: asdict(test) for metric, test in compare(result, baseline).items()}
        name = str(against) if isinstance(against, str | Path) else "the other"
        result = Result({**result, "comparison": {"against": name, "metrics": tests}})
    if report is not None:
        write_report(Path(report), result, task_result.examples)
    return result


def _to_optional_path(path: str | Path | None) -> Path | None:
    return None if path is None else Path(path)


def _run_tasks(
    context: EvaluationContext, evaluated: EvaluatedModel | None, selection: ImageSelection, device: torch.device
) -> TaskResult:
    task_result = TaskResult()
    for reason, count in selection.left_out.items():
        task_result.left_out[reason] = count
        if count:
            logger.warning("%s: %s: %d, left out", selection.source, reason, count)
    for note in selection.notes:
        task_result.warn(note)
    model = evaluated.model if evaluated else None
    if "efficiency" in context.tasks and model is not None:  # first, so that no metric's network is in the peak memory
        evaluate_efficiency(context, model, task_result)
    if "discovery" in context.tasks or "probe" in context.tasks:
        evaluate_discovery(context, model, task_result)
    if "reconstruction" in context.tasks:
        evaluate_reconstruction(context, model if isinstance(model, SlotRAE) else None, device, task_result)
    if "edits" in context.tasks and isinstance(model, SlotRAE):
        evaluate_edits(context, model, task_result)
    if "selection" in context.tasks and isinstance(model, SlotRAE):
        evaluate_selection(context, model, task_result)
    if "instances" in context.tasks:
        evaluate_instances(context, model if isinstance(model, SlotRAE) else None, task_result)
    task_result.left_out["photos that cannot be read"] = len(task_result.unreadable)
    return task_result


def _collect_settings(
    request: EvaluationRequest,
    selection: ImageSelection,
    context: EvaluationContext,
    evaluated: EvaluatedModel | None,
    task_result: TaskResult,
) -> dict[str, Any]:
    """Return the settings needed to repeat the run. Unused ones are None."""
    mask_source = reconstruction_source = None
    if request.masks:
        mask_source = f"saved in {request.masks}"
    elif evaluated and request.scores_masks:
        mask_source = evaluated.mask_source
    if "reconstruction" in context.tasks:
        reconstruction_source = f"saved in {request.reconstructions}" if request.reconstructions else "slots alone"
    return {
        "images": len(task_result.per_image) or task_result.summary["efficiency"]["batch_size"],
        "protocol": context.protocol.name,
        "data": selection.source,
        "half": request.half,
        "limit": request.limit,
        "tasks": request.tasks,
        "model": evaluated and evaluated.name,
        "model_sha256": evaluated and evaluated.sha256,
        "backbone": evaluated and evaluated.backbone,
        "input_size": evaluated and evaluated.model.input_size,
        "mask_source": mask_source,
        "reconstruction_source": reconstruction_source,
        "instance_source": request.instances and f"saved in {request.instances}",
        "covers": request.covers,
        **asdict(request.conventions),
        "slots": context.slots,
        "steps": context.steps,
        "seed": evaluated and context.seed,
        "version": __version__,
    }


def _build_result(task_result: TaskResult, request: EvaluationRequest, settings: dict[str, Any]) -> Result:
    metrics = [*DISCOVERY_METRICS, *OBJECT_GROUP_METRICS] if request.scores_masks else []
    metrics += [*RECONSTRUCTION_METRICS] if "reconstruction" in request.tasks else []
    metrics += [*EDIT_METRICS] if "edits" in request.tasks else []
    metrics += [*SELECTION_METRICS] if "selection" in request.tasks else []
    metrics += [*INSTANCE_IMAGE_METRICS] if "instances" in request.tasks else []
    rows = task_result.per_image.values()
    columns = {metric: [scores[metric] for scores in rows if metric in scores] for metric in metrics}
    return Result(
        {
            **{metric: fmean(column) if column else None for metric, column in columns.items()},
            **task_result.summary,
            "intervals": {metric: compute_bootstrap_interval(column) for metric, column in columns.items() if column},
            **settings,
            "left_out": {reason: count for reason, count in task_result.left_out.items() if count},
            "notes": task_result.notes,
            "per_image": task_result.per_image,
        }
    )
