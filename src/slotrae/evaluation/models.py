"""The models that can be scored, and what a result records about them."""

from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub.constants import HF_HUB_CACHE

from slotrae.evaluation.baselines import BASELINES, DEFAULT_BACKBONE, DEFAULT_CLUSTER_COUNT, ClusterBaseline, Clusters
from slotrae.hub.storage import STARTER_DIRECTORY, check_unambiguous
from slotrae.model import SlotRAE
from slotrae.nn.custom import CUSTOM
from slotrae.runtime.digests import compute_tensor_digest
from slotrae.scene import Scene

Segmenter = SlotRAE | ClusterBaseline
Grouping = Scene | Clusters


@dataclass(frozen=True)
class EvaluatedModel:
    """A loaded model, with its defaults."""

    model: Segmenter
    name: str
    backbone: str
    mask_source: str
    slots: int
    steps: int | None = None
    sha256: str | None = None


def load_evaluated_model(
    source: str | Path | SlotRAE | None, backbone: str | None, device: torch.device
) -> EvaluatedModel:
    if isinstance(source, str) and source in BASELINES:
        check_unambiguous(source)
        baseline = ClusterBaseline(source, backbone or DEFAULT_BACKBONE, device)
        return EvaluatedModel(baseline, source, baseline.backbone, f"{source} clusters", DEFAULT_CLUSTER_COUNT)
    if isinstance(source, SlotRAE):
        model, name = source, "a model in memory"
    else:
        model, name = SlotRAE.from_pretrained(source, device=device), str(source or "starter")
    config = model.config
    return EvaluatedModel(
        model,
        name,
        config.features.backbone,
        "custom grouper maps" if config.slots.start == CUSTOM else "Slot Attention maps",
        config.slots.count,
        config.diffusion.steps if config.generator.kind == "diffusion" else None,
        _compute_weights_digest(model),
    )


def list_model_paths(source: str | Path | SlotRAE | None, backbone: str | None) -> list[str | Path | None]:
    """The files and directories that may hold weights of `source` or of a metric's network."""
    paths: list[str | Path | None] = [STARTER_DIRECTORY, HF_HUB_CACHE, torch.hub.get_dir(), backbone]
    if isinstance(source, SlotRAE):
        return [*paths, source.config.features.backbone, source.config.pixel_decoder.weights]
    return [*paths, source]


def _compute_weights_digest(model: SlotRAE) -> str:
    """Identify the checkpoint within a run directory. The backbone is recorded by name."""
    return compute_tensor_digest(weight.float() for _, weight in sorted(model.get_weights().items()))[:16]
