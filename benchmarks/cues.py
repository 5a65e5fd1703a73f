"""Ablate the cue network's pseudo-labeler at a fixed budget, and score a short run, both without pasted scenes.

python benchmarks/cues.py ideas images coco --cache features
python benchmarks/cues.py soon images coco
"""

import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import torch.nn.functional as F
import tyro

import slotrae
from slotrae.evaluation.comparison import compare
from slotrae.nn.clustering import build_linkage_tree, cut_tree
from slotrae.training import pseudo_labeler
from slotrae.training.feature_loader import FeatureLoader

MASKS_ONLY = {
    **{f"training.{name}": 0 for name in ("pixel_steps", "polish_steps", "perceptual_weight", "adversarial_weight")},
    **{"training.cue_scenes": 0, "slots.cue_centers": False, "slots.cue_sharpness": 20, "slots.scorer": False},
}


def _cluster_by_linkage(members, unit, objectness, grid, count):
    return F.one_hot(cut_tree(build_linkage_tree(unit, grid), count), count).mT.float()


# Each idea, with the attribute of `pseudo_labeler` that implements it, and its replacement until the idea is added.
IDEAS = {
    "a metric that joins parts": ("_fit_metric", lambda semantic, *_: torch.eye(semantic.shape[-1]).to(semantic)),
    "merging connected components": ("_merge", _cluster_by_linkage),
    "down-weighting object borders": ("_HALO", 0.0),
}


def _train(images: Path, settings: dict, cache: Path | None = None) -> slotrae.SlotRAE:
    # With one step of the slots, clustering every cached view would be wasted.
    with TemporaryDirectory() as out, patch.object(FeatureLoader, "cache_trees", lambda _: None):
        return slotrae.train(images, out, steps=1, settings=MASKS_ONLY | settings, cache=cache)


def _print_row(title: str, result, before) -> None:
    test = compare(result, before)["mbo_i"]
    scores = " | ".join(f"{result[score]:.1f}" for score in ("mbo_i", "mbo_c", "mbo_i_shared_class"))
    print(
        f"| {title} | {scores} | {test.difference:+.1f} ({test.interval[0]:.1f} to {test.interval[1]:.1f}) |",
        flush=True,
    )


def measure_ideas(images: Path, data: Path, /, cache: Path, steps: int = 200) -> None:
    before = slotrae.evaluate(data, "linkage")
    _print_row("Average linkage", before, before)
    result = slotrae.evaluate(data, _train(images, {"slots.cues": 0}))
    _print_row("Standardised channels, and a mean shift", result, before)
    for added, title in enumerate(["a cue network, trained on those clusters fitted to edges", *IDEAS]):
        with ExitStack() as stack:
            for attribute, replacement in list(IDEAS.values())[added:]:
                stack.enter_context(patch.object(pseudo_labeler, attribute, replacement))
            model = _train(images, {"training.cue_steps": steps}, cache)
        before, result = result, slotrae.evaluate(data, model)
        _print_row(title, result, before)


def measure_short_run(images: Path, data: Path, /, steps: int = 40) -> None:
    """From files to a model, with nothing cached."""
    started = time.perf_counter()
    model = _train(images, {"training.cue_steps": steps})
    title = f"{steps} steps, {time.perf_counter() - started:.0f} s on {model.provenance['hardware']}"
    before = slotrae.evaluate(data, _train(images, {"training.cue_steps": 0}))
    _print_row("Untrained", before, before)
    _print_row(title, slotrae.evaluate(data, model), before)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"ideas": measure_ideas, "soon": measure_short_run})
