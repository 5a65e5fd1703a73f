"""Compare the scores at reduced precision with those in float32, on the same images.

python benchmarks/agreement.py coco [--precisions bfloat16 int8 control]

`control` is float32 on pixels moved by up to half a level of 255. It shows how much near-ties alone change a score.
"""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import tyro

from slotrae import evaluate, segment
from slotrae.evaluation.comparison import compare
from slotrae.evaluation.result import Result
from slotrae.evaluation.selection import select_images
from slotrae.nn import FeatureSpace
from slotrae.runtime import devices

ROWS = (("mBO_i", 0, "mbo_i"), ("PSNR", 0, "psnr"), ("mBO_i as `segment` writes the masks", 1, "mbo_i"))


def evaluate_precision(data: Path, precision: str) -> tuple[Result, Result]:
    paths = [item.path for item in select_images(data, needs_masks=True, half=None, limit=None).items]
    extract = FeatureSpace.extract

    def extract_dithered(features: FeatureSpace, pixels: torch.Tensor) -> torch.Tensor:
        noise = torch.rand(pixels.shape[1:], generator=torch.Generator().manual_seed(0)) - 0.5
        return extract(features, pixels + noise.to(pixels.device) / 255)

    is_control = precision == "control"
    with (
        patch.dict(os.environ, SLOTRAE_PRECISION="float32" if is_control else precision),
        patch.object(FeatureSpace, "extract", extract_dithered if is_control else extract),
        TemporaryDirectory() as masks,
    ):
        segment(paths, masks)
        return evaluate(data, tasks=["discovery", "reconstruction"], image_metrics=["psnr"]), evaluate(
            data, masks=masks
        )


def main(data: Path, /, precisions: tuple[str, ...] = ()) -> None:
    reference = evaluate_precision(data, "float32")
    print("| Precision | Score | In float32 | Change | 95% interval |\n|---|---|---|---|---|")
    for precision in precisions or [devices.get_precision(devices.choose_device())]:
        results = evaluate_precision(data, precision)
        for title, index, metric in ROWS:
            test = compare(results[index], reference[index])[metric]
            change = "{:+.3f} | {:+.3f} to {:+.3f}".format(test.difference, *test.interval)
            print(f"| {precision} | {title} | {reference[index][metric]:.2f} | {change} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
