"""The edits task: removal, insertion and fills with known content, each beside plain baselines."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import islice
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps
from tqdm import tqdm

from slotrae.data.types import Box
from slotrae.editing.selection import Selection
from slotrae.errors import ModelError
from slotrae.evaluation import edit_detector
from slotrae.evaluation.context import EvaluationContext, ReportExample, TaskResult
from slotrae.evaluation.edit_baselines import fill_grey, fill_shifted_copy
from slotrae.evaluation.edit_cases import DEFAULT_CASE_COUNT, EditCase, choose_cases, find_host_index
from slotrae.evaluation.edit_detector import Detection, Detector
from slotrae.evaluation.edit_holes import FillScorer
from slotrae.evaluation.edit_pasted import iter_pasted_cases
from slotrae.evaluation.items import EvaluationItem
from slotrae.evaluation.tables import EDIT_KINDS
from slotrae.model import SlotRAE
from slotrae.nn.perceptual import LPIPS
from slotrae.scene import Scene
from slotrae.segmentation.geometry import isin

_MODEL = "model"
_THUMBNAIL_SIDE = 256
_SCENE_CACHE_SIZE = 8  # a host is a few cases ahead, so it is seldom encoded twice


def evaluate_edits(context: EvaluationContext, model: SlotRAE, task_result: TaskResult) -> None:
    detector = edit_detector.load_detector(model.device)
    requested_count = context.cases or DEFAULT_CASE_COUNT
    cases = choose_cases(context.items, detector, requested_count, task_result)
    if len(cases) < requested_count:
        task_result.warn(f"the images give only {len(cases)} cases for edits, not {requested_count}")
    scorer = _EditScorer(context, model, detector, task_result)
    get_scene = lru_cache(_SCENE_CACHE_SIZE)(lambda index: scorer.encode(cases[index].item.read_image()))
    slot_counts = []
    for index, case in enumerate(tqdm(cases, "edits", unit="case", leave=False, disable=None)):
        scene = get_scene(index)
        slot_counts.append(len(scene))
        by_click, by_box = model.select(scene, [case.click]), model.select(scene, box=case.outline)
        scorer.score_removal("removal", case, by_click)
        scorer.score_removal("removal_box", case, by_box)
        if (host := find_host_index(cases, index)) is None:
            task_result.left_out["insertions with no photo that lacks the class"] += 1
        else:
            scorer.score_insertion("insertion", case, by_click, cases[host], get_scene(host), own_pixels=False)
            scorer.score_insertion("insertion_box", case, by_box, cases[host], get_scene(host), own_pixels=True)
    _score_known_fills(scorer, cases, requested_count)
    scorer.summarize()
    task_result.summary["edits"] = {
        "judge": edit_detector.DETECTOR_ID,
        "cases": len(cases),
        "slots_a_photo": fmean(slot_counts),
        "removed_share": fmean(scorer.removed_percentages),
        "failures": {kind: dict(reasons.most_common()) for kind, reasons in scorer.failures.items()},
    }


def _score_known_fills(scorer: _EditScorer, cases: list[EditCase], pasted_count: int) -> None:
    task_result = scorer.task_result
    try:
        lpips = LPIPS.from_pretrained().to(scorer.model.device)
    except ModelError as error:
        task_result.warn(f"the LPIPS of holes was not measured: {error}")
        return
    fill_scorer = FillScorer(scorer.encode, scorer.remove_mask, scorer.render, lpips)
    for case in tqdm(cases, "holes", unit="case", leave=False, disable=None):
        if case.hole is None:
            task_result.left_out["holes with no room in the background"] += 1
        else:
            scorer.record(case.item, "hole_lpips", fill_scorer.score_disc(case.item.read_image(), case.hole))
    pasted_cases = islice(iter_pasted_cases(scorer.context.items), pasted_count)
    for pasted in tqdm(pasted_cases, "pasted objects", pasted_count, unit="case", leave=False, disable=None):
        scorer.record(pasted.item, "pasted_lpips", fill_scorer.score_pasted(pasted))


class _EditScorer:
    """Applies each edit with the model and the baselines, and accumulates scores."""

    def __init__(self, context: EvaluationContext, model: SlotRAE, detector: Detector, task_result: TaskResult) -> None:
        self.context, self.model, self.detector, self.task_result = context, model, detector, task_result
        self.baselines: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.removed_percentages: list[float] = []  # reported because erasing the whole image would pass
        self.changed: Counter[str] = Counter()
        self.failures: dict[str, Counter[str]] = {kind: Counter() for kind in EDIT_KINDS}
        self.examples: defaultdict[str, list[ReportExample]] = defaultdict(list)

    def encode(self, image: Image.Image) -> Scene:
        return self.model.encode(image, self.context.requested_slots, self.context.seed)

    def render(self, scene: Scene) -> Image.Image:
        return self.model.render(scene, self.context.steps, self.context.seed)

    def remove_mask(self, scene: Scene, mask: NDArray[np.bool_]) -> Scene:
        selection = self.model.select(scene, mask=mask)
        return selection.scene.remove(selection.slot)

    def score_removal(self, kind: str, case: EditCase, selection: Selection) -> None:
        image, is_whole_image = selection.scene.photo, len(selection.scene) == 1
        if is_whole_image:
            region, edited_image = np.ones(image.size[::-1], bool), image
        else:
            edited = selection.scene.remove(selection.slot)
            region, edited_image = edited.edited_region.numpy(), self.render(edited)
        edited_images = {
            _MODEL: edited_image,
            "grey_fill": fill_grey(image, region),
            "cut_and_paste": fill_shifted_copy(image, region),
        }

        def get_failure(after: list[Detection], min_score: float = 0.0) -> str | None:
            if is_whole_image:
                return edit_detector.WHOLE_IMAGE_SELECTED
            return edit_detector.check_removal(case.target, case.others, case.detections, after, region, min_score)

        detections = self._score_edit(kind, case, selection, image, region, edited_images, get_failure, case.target.box)
        if kind == "removal":
            self.removed_percentages.append(100 * float(region.mean()))
            failures = {
                method: get_failure(after, edit_detector.CONFIDENT_SCORE) for method, after in detections.items()
            }
            self.record(
                case.item, "removal_sure", {method: 0.0 if each else 100.0 for method, each in failures.items()}
            )

    def score_insertion(
        self, kind: str, case: EditCase, selection: Selection, host: EditCase, host_scene: Scene, own_pixels: bool
    ) -> None:
        image, edited = host_scene.photo, host_scene.add(selection.scene, selection.slot, own_pixels=own_pixels)
        expected = Detection(case.target.label, _transfer_box(case.outline, selection, host_scene))
        covered = isin(edited.labels, edited.layers[-1].numbers).numpy()
        pasted = image.copy()
        pasted.paste(edited.layers[-1].render_rgba((0, 0, *image.size)).convert("RGB"), mask=Image.fromarray(covered))
        edited_images = {_MODEL: self.render(edited), "grey_fill": fill_grey(image, covered), "cut_and_paste": pasted}
        get_failure = partial(edit_detector.check_insertion, expected, host.detections)
        region = edited.edited_region.numpy()
        self._score_edit(kind, case, selection, image, region, edited_images, get_failure, expected.box)

    def record(self, item: EvaluationItem, metric: str, values: dict[str, float]) -> None:
        """Store one case's `values`, by method."""
        for method, value in values.items():
            if method == _MODEL:
                self.task_result.record(item, {metric: value})
            else:
                self.baselines[method][metric].append(value)

    def summarize(self) -> None:
        summary = self.task_result.summary
        summary["pixels_changed_outside"] = self.changed[_MODEL]
        for method, metrics in self.baselines.items():
            summary[method] = {metric: fmean(values) for metric, values in metrics.items()}
            if method in self.changed:
                summary[method]["pixels_changed_outside"] = self.changed[method]
        for kind, examples in self.examples.items():
            self.task_result.examples[f"Every failed {EDIT_KINDS[kind]}"] = sorted(
                examples, key=lambda example: example.rank
            )

    def _score_edit(
        self,
        kind: str,
        case: EditCase,
        selection: Selection,
        image: Image.Image,
        region: NDArray[np.bool_],
        edited_images: dict[str, Image.Image],
        get_failure: Callable[[list[Detection]], str | None],
        box: Box,
    ) -> dict[str, list[Detection]]:
        detections = {}
        for method, edited_image in edited_images.items():
            after = detections[method] = self.detector(edited_image)
            reason = get_failure(after)
            self.record(case.item, kind, {method: 0.0 if reason else 100.0})
            self.changed[method] += int(((np.asarray(edited_image) != np.asarray(image)).any(-1) & ~region).sum())
            if reason and method == _MODEL:
                self.failures[kind][reason] += 1
                if self.context.include_examples:
                    self.examples[kind].append(_build_example(case, selection, edited_image, box, after, reason))
        return detections


def _transfer_box(box: Box, selection: Selection, host_scene: Scene) -> Box:
    """Return the position in `host_scene` of `box`, after `selection` is added to it."""
    source_size, host_size, centre = (
        np.array(selection.scene.photo.size),
        np.array(host_scene.photo.size),
        np.array(selection.scene.centre(selection.slot)),
    )
    corners = centre * host_size / source_size + (np.reshape(box, (2, 2)) - centre) * math.sqrt(
        host_size.prod() / source_size.prod()
    )
    return tuple(corners.clip(0, host_size).round().astype(int).flatten().tolist())


def _build_example(
    case: EditCase, selection: Selection, edited_image: Image.Image, box: Box, after: list[Detection], reason: str
) -> ReportExample:
    image, selected = selection.scene.photo, Image.fromarray(selection.mask.numpy())
    source = Image.composite(image, Image.blend(image, Image.new("RGB", image.size), 0.6), selected)
    line_width = max(1, max(source.size) // _THUMBNAIL_SIDE)
    ImageDraw.Draw(source).circle(case.click, 4 * line_width, "red", "white", line_width)
    marked = edited_image.copy()
    ImageDraw.Draw(marked).rectangle(box, outline="yellow", width=line_width)
    images = {"target and selection": source, "result": marked}
    found = ", ".join(f"{count} {label}" for label, count in Counter(each.label for each in after).items())
    thumbnails = {name: ImageOps.contain(each, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE)) for name, each in images.items()}
    return ReportExample(
        reason, case.item.name, f"{case.target.label}; found afterwards: {found or 'nothing'}", thumbnails
    )
