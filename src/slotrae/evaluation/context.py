"""The inputs and outputs that all tasks share, and batched loading of images."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from PIL import Image
from tqdm import tqdm

from slotrae.errors import DataError, ImageError
from slotrae.evaluation.items import EvaluationItem
from slotrae.evaluation.protocols import ScoringProtocol
from slotrae.evaluation.saved_instances import SavedInstances
from slotrae.evaluation.saved_predictions import SavedMasks, SavedReconstructions
from slotrae.runtime.thread_pools import map_prefetched

logger = logging.getLogger(__name__)


BATCH_SIZE = 32
EXAMPLES_PER_RANK = 3


@dataclass(frozen=True)
class EvaluationContext:
    items: Sequence[EvaluationItem]
    protocol: ScoringProtocol
    tasks: Sequence[str]
    image_metrics: Sequence[str]
    masks: SavedMasks | None
    reconstructions: SavedReconstructions | None
    slots: int | None
    steps: int | None
    seed: int
    include_examples: bool
    requested_slots: int | None = None  # the `slots` argument; with None, edits use the model's adaptive count
    cases: int | None = None
    selector: str | None = None
    instances: SavedInstances | None = None


@dataclass(frozen=True)
class ReportExample:
    """One figure of the report."""

    rank: str  # best, median or worst, or why an edit failed
    name: str
    caption: str
    images: Mapping[str, Image.Image]


@dataclass
class TaskResult:
    """Accumulates the tasks' measurements."""

    summary: dict[str, Any] = field(default_factory=dict)
    per_image: dict[str, dict[str, float]] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    examples: dict[str, list[ReportExample]] = field(default_factory=dict)  # by the title of their section
    unreadable: set[str] = field(default_factory=set)

    def record(self, item: EvaluationItem, scores: Mapping[str, float]) -> None:
        self.per_image.setdefault(item.name, {}).update(scores)

    def warn(self, note: str) -> None:
        """Log `note`, and store it in the result."""
        logger.warning("%s", note)
        self.notes.append(note)


def iter_loaded_batches[Loaded](
    items: Sequence[EvaluationItem],
    load: Callable[[EvaluationItem], Loaded],
    task_result: TaskResult,
    title: str,
    batch_size: int = BATCH_SIZE,
) -> Iterator[list[Loaded]]:
    """Yield batches that worker threads prefetch. An unreadable image is logged, counted and skipped."""

    def try_load(item: EvaluationItem) -> Loaded | None:
        if item.name in task_result.unreadable:
            return None
        try:
            return load(item)
        except ImageError as error:
            logger.warning("skipped: %s", error)
            task_result.unreadable.add(item.name)
            return None

    results = tqdm(map_prefetched(try_load, items), title, total=len(items), unit="image", leave=False, disable=None)
    loaded = (each for each in results if each is not None)
    while batch := list(islice(loaded, batch_size)):
        yield batch
    if all(item.name in task_result.unreadable for item in items):
        raise DataError(f"none of the {len(items)} images can be read; replace them")


def select_ranked_examples(
    context: EvaluationContext, task_result: TaskResult, metric: str, lower_is_better: bool = False
) -> list[tuple[str, EvaluationItem]]:
    """Return the best, median and worst images. Tasks predict these again, so that scoring stores no images."""
    scored = [item for item in context.items if metric in task_result.per_image.get(item.name, {})]
    scored.sort(key=lambda item: task_result.per_image[item.name][metric], reverse=not lower_is_better)
    count = max(1, min(EXAMPLES_PER_RANK, len(scored) // 3))
    starts = {"best": 0, "median": (len(scored) - count) // 2, "worst": len(scored) - count}
    return [(rank, item) for rank, start in starts.items() for item in scored[start : start + count]]
