"""Efficiency (the paper's Table 3): size, training time, latency, throughput and peak memory."""

import statistics
import sys
from typing import cast

import torch
from torch import Tensor

from slotrae.evaluation.context import EvaluationContext, TaskResult, iter_loaded_batches
from slotrae.evaluation.crops import crop_image
from slotrae.evaluation.models import Segmenter
from slotrae.model import SlotRAE
from slotrae.runtime.devices import get_hardware_name, get_inference_batch_size, measure_time
from slotrae.scene import Scene

LATENCY_RUNS, THROUGHPUT_RUNS = 5, 2


def evaluate_efficiency(context: EvaluationContext, model: Segmenter, task_result: TaskResult) -> None:
    """Time encoding, generation and decoding, excluding file reads and one warm-up run."""
    batches = iter_loaded_batches(
        context.items[: get_inference_batch_size(model.device)],
        lambda item: crop_image(item.read_image(), model.input_size, context.protocol.image_filter),
        task_result,
        "efficiency",
    )
    images = [image for batch in batches for image in batch]
    if model.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(model.device)
    latency = _measure_median_seconds(context, model, images[:1], LATENCY_RUNS)
    memory_kind, peak_memory = _get_peak_memory(model.device)
    batch_seconds = _measure_median_seconds(context, model, images, THROUGHPUT_RUNS)["total"]

    parameters = {name: sum(weight.numel() for weight in part.parameters()) for name, part in model.named_children()}
    task_result.summary["efficiency"] = {
        "parameters": parameters | {"total": sum(weight.numel() for weight in model.parameters())},
        "training_seconds": model.provenance.get("seconds") if isinstance(model, SlotRAE) else 0.0,
        "latency_seconds": latency,
        "photos_per_second": len(images) / batch_seconds,
        "batch_size": len(images),
        "peak_memory_bytes": peak_memory,
        "memory_kind": memory_kind,
        "hardware": get_hardware_name(model.device),
    }


def _measure_median_seconds(
    context: EvaluationContext, model: Segmenter, images: list[Tensor], runs: int
) -> dict[str, float]:
    _, *timings = (_measure_stage_seconds(context, model, images) for _ in range(1 + runs))
    return {stage: statistics.median(timing[stage] for timing in timings) for stage in timings[0]}


def _measure_stage_seconds(context: EvaluationContext, model: Segmenter, images: list[Tensor]) -> dict[str, float]:
    seconds = {}
    scenes, seconds["encode"] = measure_time(
        lambda: model.encode(images, context.slots, context.seed, fast=True), model.device
    )
    if isinstance(model, SlotRAE):
        encoded = cast(list[Scene], scenes)
        tokens, seconds["generate"] = measure_time(
            lambda: model.generate(encoded, context.steps, context.seed), model.device
        )
        _, seconds["decode"] = measure_time(lambda: model.decode(tokens), model.device)
    return seconds | {"total": sum(seconds.values())}


def _get_peak_memory(device: torch.device) -> tuple[str, int | None]:
    if device.type == "cuda":
        return "GPU tensors", torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return "held by the GPU driver", torch.mps.driver_allocated_memory()
    return "whole process", get_peak_process_memory()


def get_peak_process_memory() -> int | None:
    """Return this process's peak resident set size in bytes, or None on Windows."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
