"""`slotrae demo`."""

from pathlib import Path

import slotrae
from slotrae.cli.flags import Device, ImagePaths, Model, Overwrite, Seed, defer_model


def demo(
    paths: ImagePaths = (),
    /,
    out: Path = Path("demo"),
    model: Model = None,
    seed: Seed = 0,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Show the slots, reconstruction and edits of some images, or of the samples, in one contact sheet.

    Args:
        out: The output directory for demo.png.
    """
    print(slotrae.demo(paths, out, defer_model(model, device), seed, overwrite=overwrite))
