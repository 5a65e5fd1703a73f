"""`slotrae studio`."""

from pathlib import Path
from typing import Annotated

from tyro.conf import arg

import slotrae
from slotrae.cli.flags import Decoder, Device, Model, defer_model


def studio(
    paths: Annotated[tuple[Path, ...], arg(metavar="PATH ...", help="Images, directories or scene files.")] = (),
    /,
    model: Model = None,
    port: Annotated[int | None, arg(metavar="PORT")] = None,
    no_browser: bool = False,
    memory: Annotated[int, arg(metavar="MIB")] = 2048,
    selector: Annotated[str | None, arg(metavar="NAME")] = None,
    decoder: Decoder = None,
    device: Device = None,
) -> None:
    """Serve a local web page for selecting objects, removing them, and dragging them between images.

    Args:
        port: The port on 127.0.0.1. Default: any free port.
        no_browser: Only print the URL.
        memory: The memory limit for open images and their undo history.
        selector: label-free (default), or sam2 for the supervised SAM 2.1.
    """
    slotrae.open_studio(paths, defer_model(model, device, decoder), port, not no_browser, memory, selector)
