"""`slotrae discover` and `slotrae search`."""

import os
import sys
from dataclasses import asdict
from json import dumps
from pathlib import Path
from typing import Annotated

from tyro.conf import arg

import slotrae
from slotrae.cli.flags import Device, ImagePaths, MinScore, Model, Overwrite, defer_model, parse_image_point


def discover(
    paths: ImagePaths,
    /,
    out: Path,
    groups: Annotated[int | None, arg(metavar="N")] = None,
    min_score: MinScore = None,
    model: Model = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Find and group the objects in images, and export them as COCO and YOLO data sets.

    Open OUT/report.html; name, merge and drop groups in OUT/groups.json; and repeat the command to apply that.

    Args:
        out: The output directory. The same command resumes an interrupted job, and adds new images to the groups.
        groups: The number of groups. Default: the existing ones, or the square root of the instance count, up to 40.
    """
    result = slotrae.discover(paths, out, model, groups, min_score=min_score, device=device, overwrite=overwrite)
    if os.environ.get("RANK", "0") == "0":  # once, under torchrun
        print(*result.written, sep="\n")


def search(
    out: Annotated[Path, arg(metavar="OUT")],
    query: Annotated[str, arg(metavar="IMAGE:X,Y")],
    /,
    count: Annotated[int, arg(metavar="N")] = 11,
    sheet: Annotated[Path | None, arg(metavar="FILE")] = None,
    model: Model = None,
    device: Device = None,
    json: bool = False,
) -> str:
    """List and draw the instances in other images that are most similar to the object at a pixel.

    Each line has the similarity, the box as L,T,R,B, the category and the image, separated by tabs.

    Args:
        out: An output directory of `slotrae discover`.
        query: An image and a pixel of the object in it, such as kitchen.jpg:210,140.
        count: The number of matches.
        sheet: The contact sheet to write. Default: OUT/search.png.
        json: Print JSON.
    """
    result = slotrae.search(out, *parse_image_point(query), count, defer_model(model, device), sheet=sheet)
    if json:
        return dumps(asdict(result), indent=2, default=str)
    print(f"wrote {result.sheet}", file=sys.stderr)
    return "\n".join(
        f"{match.similarity:.3f}\t{','.join(map(str, match.box))}\t{match.category or '(dropped)'}\t{match.image}"
        for match in result.matches
    )
