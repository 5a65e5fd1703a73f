"""The arguments of `evaluate`, validated before any data or model is loaded."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from slotrae.data.annotations import Conventions
from slotrae.errors import SettingsError
from slotrae.evaluation.baselines import BASELINES
from slotrae.evaluation.image_metrics import IMAGE_METRICS
from slotrae.segmentation.selector_factory import check_selector_name

TASKS = ("discovery", "reconstruction", "efficiency", "probe", "edits", "selection", "instances")


@dataclass(frozen=True)
class EvaluationRequest:
    model: object
    tasks: Sequence[str]
    masks: Path | None
    reconstructions: Path | None
    instances: Path | None
    covers: str | None
    image_metrics: Sequence[str]
    half: str | None
    limit: int | None
    slots: int | None
    steps: int | None
    seed: int
    backbone: str | None
    cases: int | None
    selector: str | None
    conventions: Conventions

    def __post_init__(self) -> None:
        self._check_values()
        self._check_combinations()

    @property
    def scores_masks(self) -> bool:
        return "discovery" in self.tasks or "probe" in self.tasks

    @property
    def needs_annotations(self) -> bool:
        return self.scores_masks or not {"edits", "selection", "instances"}.isdisjoint(self.tasks)

    @property
    def model_tasks(self) -> set[str]:
        """The tasks for which no predictions were saved."""
        saved = {"discovery": self.masks, "reconstruction": self.reconstructions, "instances": self.instances}
        return {task for task in self.tasks if saved.get(task) is None}

    @property
    def is_baseline(self) -> bool:
        return isinstance(self.model, str) and self.model in BASELINES

    @property
    def runs_sampler(self) -> bool:
        return not self.is_baseline and bool(self.model_tasks & {"reconstruction", "efficiency", "edits"})

    def _check_values(self) -> None:
        _check_choices("tasks", self.tasks, TASKS)
        _check_choices("image_metrics", self.image_metrics, IMAGE_METRICS)
        check_selector_name(self.selector)
        if self.half is not None:
            _check_choices("half", [self.half], ("a", "b"))
        if self.covers is not None:
            _check_choices("covers", [self.covers], ("photo", "crop"))
        if self.conventions.label_255 is not None:
            _check_choices("label_255", [self.conventions.label_255], ("object", "ignore"))
        if self.conventions.mask_orientation is not None:
            _check_choices("mask_orientation", [self.conventions.mask_orientation], ("upright", "stored"))
        for name, count in (("limit", self.limit), ("slots", self.slots), ("steps", self.steps), ("cases", self.cases)):
            if count is not None and count < 1:
                raise SettingsError(f"--{name} is {count}; expected 1 or more")
        if not 0 <= self.seed < 2**63:
            raise SettingsError(f"--seed is {self.seed}; expected from 0 to 2**63 - 1")

    def _check_combinations(self) -> None:
        if self.masks and "discovery" not in self.tasks:
            raise SettingsError("--masks is scored by the discovery task; add it to --tasks")
        if self.reconstructions and "reconstruction" not in self.tasks:
            raise SettingsError("--reconstructions is scored by the reconstruction task; add it to --tasks")
        if self.instances and "instances" not in self.tasks:
            raise SettingsError("--instances is scored by the instances task; add it to --tasks")
        if self.masks and "probe" in self.tasks:
            raise SettingsError("the probe reads a model's slots, which saved masks lack; drop --masks or the probe")
        if self.covers and not (self.masks or self.reconstructions):
            raise SettingsError("--covers describes saved predictions; add --masks or --reconstructions")
        if not self.model_tasks and (self.model is not None or self.slots is not None):
            raise SettingsError("saved predictions are scored as they are; drop --model and --slots")
        if self.is_baseline and (unsupported := self.model_tasks & {"reconstruction", "edits", "selection"}):
            raise SettingsError(f"{self.model} only finds objects; drop the {max(unsupported)} task")
        if self.is_baseline and "instances" in self.model_tasks:
            raise SettingsError(f"{self.model} gives its clusters no scores; drop the instances task")
        if self.cases and "edits" not in self.tasks:
            raise SettingsError("--cases counts the cases of the edits task; add it to --tasks")
        if self.selector and "selection" not in self.tasks:
            raise SettingsError(f"--selector {self.selector} is scored by the selection task; add it to --tasks")
        if self.slots and self.model_tasks <= {"selection", "instances"}:
            raise SettingsError(f"--slots {self.slots} has no effect on the {max(self.model_tasks)} task; drop it")
        if self.backbone and not self.is_baseline:
            raise SettingsError(
                f"--backbone {self.backbone} needs --model kmeans or linkage; a model has its own backbone"
            )
        if self.steps and not self.runs_sampler:
            raise SettingsError(
                "--steps sets the sampler, which only a model's reconstruction, efficiency and edits run"
            )


def _check_choices(parameter: str, values: Sequence[str], choices: Collection[str]) -> None:
    if not values:
        raise SettingsError(f"{parameter} is empty; expected any of {', '.join(choices)}")
    for value in values:
        if value not in choices:
            raise SettingsError(f"{parameter}={value!r} is invalid; expected one of {', '.join(choices)}")
