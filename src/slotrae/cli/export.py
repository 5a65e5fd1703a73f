"""`slotrae export`."""

from pathlib import Path
from typing import Annotated

from tyro.conf import arg

import slotrae
from slotrae.cli.flags import Fast, Model, Seed, Slots, defer_model


def export(
    out: Path,
    model: Model = None,
    size: Annotated[tuple[int, int], arg(metavar="WIDTH HEIGHT")] = (640, 480),
    slots: Slots = None,
    seed: Seed = 0,
    fast: Fast = False,
) -> None:
    """Write the image-to-masks graph as one ONNX file, in float32. The file contains the backbone's weights.

    Args:
        out: The file to write, such as masks.onnx.
        size: The fixed input size, in pixels.
    """
    print(slotrae.export(out, defer_model(model, "cpu"), size, slots, seed, fast=fast))
