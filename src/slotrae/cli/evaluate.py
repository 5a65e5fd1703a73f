"""`slotrae evaluate`: score a model, or anyone's saved predictions."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from tyro.conf import arg

Task = Literal["discovery", "reconstruction", "efficiency", "probe", "edits", "selection", "instances"]
ImageMetric = Literal["psnr", "ssim", "lpips", "resnet", "fid"]


def evaluate(
    data: Path,
    /,
    model: Annotated[str | None, arg(metavar="MODEL")] = None,
    tasks: Annotated[tuple[Task, ...] | None, arg(metavar="TASK ...")] = None,
    protocol: Literal["oclf", "spot", "slotdiffusion", "coda"] = "oclf",
    keep_crowds: bool = False,
    label_255: Annotated[Literal["object", "ignore"] | None, arg(metavar="{object,ignore}")] = None,
    mask_orientation: Annotated[Literal["upright", "stored"] | None, arg(metavar="{upright,stored}")] = None,
    masks: Annotated[Path | None, arg(metavar="DIR")] = None,
    reconstructions: Annotated[Path | None, arg(metavar="DIR")] = None,
    instances: Annotated[Path | None, arg(metavar="FILE.json")] = None,
    covers: Annotated[Literal["photo", "crop"] | None, arg(metavar="{photo,crop}")] = None,
    image_metrics: Annotated[tuple[ImageMetric, ...], arg(metavar="METRIC ...")] = get_args(ImageMetric),
    half: Annotated[Literal["a", "b"] | None, arg(metavar="{a,b}")] = None,
    limit: Annotated[int | None, arg(metavar="N")] = None,
    cases: Annotated[int | None, arg(metavar="N")] = None,
    selector: Annotated[Literal["label-free", "sam2"] | None, arg(metavar="{label-free,sam2}")] = None,
    slots: Annotated[int | None, arg(metavar="K")] = None,
    steps: Annotated[int | None, arg(metavar="N")] = None,
    seed: int = 0,
    backbone: Annotated[str | None, arg(metavar="NAME")] = None,
    device: Annotated[str | None, arg(metavar="DEVICE")] = None,
    against: Annotated[Path | None, arg(metavar="FILE.json")] = None,
    report: Annotated[Path | None, arg(metavar="FILE.html")] = None,
    json: bool = False,
) -> str:
    """Score a model, or saved predictions, on a data set.

    Args:
        data: COCO or PASCAL VOC as downloaded, a labeling tool's COCO export, or images with label maps.
            Reconstruction and efficiency also take a plain directory of images.
        model: A model's directory or hub id, or a baseline that needs no training: kmeans or linkage.
            By default, the starter model.
        tasks: Any of discovery, reconstruction, efficiency, probe, edits, selection and instances.
            By default, discovery, or the task of the saved predictions.
        protocol: The evaluation protocol for masks.
        keep_crowds: Score crowd annotations as objects.
        label_255: What 255 means in a label-map directory. Required if a map has it beside other labels.
        mask_orientation: Whether masks were drawn after (upright) or before (stored) an image's EXIF rotation.
            Required if their size does not show it.
        masks: A directory of saved masks (STEM.labels.png, STEM.png or STEM.npy) to score instead of a model's.
        reconstructions: A directory of saved images (STEM.reconstruction.png or STEM.png) to score likewise.
        instances: A COCO results file, or a COCO file with scores, to score instead of a model's instances.
        covers: What saved predictions show, at any resolution: the whole image or its center crop.
            Without it they must have the image's own size.
        image_metrics: The metrics of the reconstruction task. fid includes KID.
            lpips, resnet and fid each download a network.
        half: Score one fixed half of the set: choose settings on a, confirm them on b.
        limit: Score only the first N images.
        cases: The number of objects in the edits task, one per image. By default, 100.
        selector: What the selection task scores. By default, label-free; sam2 is SAM 2.1, which is supervised.
        slots: The slot count per image. By default, 6 on VOC, otherwise the model's setting.
        steps: Sampler steps. By default, the model's setting.
        seed: Seed of the initial slots and of the sampler's noise.
        backbone: The features that kmeans and linkage cluster. By default, dinov2-small-registers.
        device: Such as cpu, cuda or mps. By default, the fastest one.
        against: An earlier result, saved from --json, to run a paired test against.
        report: Also write a self-contained HTML page with the tables and example images.
        json: Print the whole result as JSON, each image's scores included.
    """
    from slotrae import evaluation

    result = evaluation.evaluate(
        data,
        model,
        tasks=tasks,
        protocol=protocol,
        keep_crowds=keep_crowds,
        label_255=label_255,
        mask_orientation=mask_orientation,
        masks=masks,
        reconstructions=reconstructions,
        instances=instances,
        covers=covers,
        image_metrics=image_metrics,
        half=half,
        limit=limit,
        cases=cases,
        selector=selector,
        slots=slots,
        steps=steps,
        seed=seed,
        backbone=backbone,
        device=device,
        against=against,
        report=report,
    )
    return result.to_json() if json else str(result)
