"""`slotrae edit`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import UseAppendAction, arg

import slotrae
from slotrae.cli.flags import (
    Decoder,
    Device,
    Model,
    Overwrite,
    Slots,
    Steps,
    defer_model,
    parse_image_point,
    parse_point,
)
from slotrae.errors import SettingsError

Point = tuple[float, float]


def edit(
    image: Path,
    /,
    out: Path,
    remove: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="X,Y")] = (),
    remove_box: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="L,T,R,B")] = (),
    remove_mask: Annotated[UseAppendAction[tuple[Path, ...]], arg(metavar="FILE")] = (),
    add: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="OTHER:X,Y[:X,Y]")] = (),
    swap: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="X,Y:OTHER:X,Y")] = (),
    move: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="X,Y:X,Y")] = (),
    resize: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="X,Y:FACTOR")] = (),
    selector: Annotated[Literal["label-free", "sam2"] | None, arg(metavar="{label-free,sam2}")] = None,
    mask_orientation: Annotated[Literal["upright", "stored"] | None, arg(metavar="{upright,stored}")] = None,
    from_slots: bool = False,
    whole: bool = False,
    save: Annotated[Path | None, arg(metavar="FILE.scene")] = None,
    model: Model = None,
    slots: Slots = None,
    steps: Steps = None,
    seed: Annotated[int | None, arg(metavar="INT")] = None,
    decoder: Decoder = None,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Remove, move or resize objects in an image, or insert them from others. Each edit's flag may be repeated.

    `edit DIR --remove-mask MASK_DIR --out DIR` pairs images and masks by stem, and resumes an interrupted job.

    Args:
        image: The image to edit, a .scene file that --save wrote, or a directory of images.
        out: The image file, or directory, to write. Transparency, bit depth, color profile and metadata are kept.
        remove: Remove the object at this pixel, counted from the top left.
        remove_box: Remove the object in this box: its left, top, right and bottom in pixels.
        remove_mask: Remove what is white or opaque in this mask, which has the image's size.
        add: Insert the object at a pixel of another image. A second point sets its center.
        swap: Replace the object at a pixel with the one at a pixel of another image.
        move: Center the object at the first pixel on the second.
        resize: Scale the object at a pixel about its center.
        selector: What finds the object at a pixel or in a box. Default: label-free. sam2 is the supervised SAM 2.1.
        mask_orientation: Whether masks follow the EXIF rotation of their images, if their size does not show it.
        from_slots: Render placed objects from their slots, instead of copying their source pixels.
        whole: Regenerate the whole image from its slots, as the paper does, instead of only the edited region.
        save: Also write the scene with its edits, which can be opened instead of an image.
        seed: The random seed. Default: 0, or the seed of a .scene file.
    """
    loader = defer_model(model, device, decoder)
    if image.is_dir():
        if len(remove_mask) != 1 or any((remove, remove_box, add, swap, move, resize, from_slots, save)):
            raise SettingsError(f"{image} is a directory; expected one --remove-mask MASK_DIR and no other edit")
        result = slotrae.edit_directory(
            image,
            out,
            remove_mask[0],
            loader,
            slots,
            steps,
            seed or 0,
            not whole,
            mask_orientation=mask_orientation,
            overwrite=overwrite,
        )
        for path in result.written:
            print(path)
        return
    removals, additions = [parse_point(text) for text in remove], [_parse_addition(text) for text in add]
    swap_parts = _split_point(swap, "--swap", "210,140:garden.jpg:90,300")
    swaps = [(point, *parse_image_point(rest)) for point, rest in swap_parts]
    moves = [(point, parse_point(rest)) for point, rest in _split_point(move, "--move", "210,140:400,150")]
    resizes = [(point, _parse_factor(rest)) for point, rest in _split_point(resize, "--resize", "210,140:1.5")]
    options: dict[str, Any] = {"swap": swaps, "move": moves, "resize": resizes, "save": save, "selector": selector}
    options |= {"remove_box": [_parse_box(text) for text in remove_box], "own_pixels": False if from_slots else None}
    options |= {"remove_mask": remove_mask, "mask_orientation": mask_orientation}
    print(slotrae.edit(image, out, removals, additions, loader, slots, steps, seed, not whole, **options))
    if save:
        print(save)


def _parse_box(text: str) -> tuple[float, float, float, float]:
    try:
        left, top, right, bottom = map(float, text.split(","))
    except ValueError:
        raise SettingsError(f"{text!r} is not a box; expected L,T,R,B in pixels, such as 180,110,250,190") from None
    return left, top, right, bottom


def _parse_factor(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise SettingsError(f"{text!r} is not a factor; expected a number, such as 0.5 or 2") from None


def _split_point(texts: tuple[str, ...], flag: str, example: str) -> list[tuple[Point, str]]:
    """Return the leading point of each of `texts`, and the remainder."""
    if malformed := [text for text in texts if ":" not in text]:
        raise SettingsError(f"{flag} {malformed[0]} has no ':'; expected a value such as {flag} {example}")
    return [(parse_point(point), rest) for point, _, rest in (text.partition(":") for text in texts)]


def _parse_addition(text: str) -> tuple[Path, Point, Point | None]:
    if match := re.fullmatch(r"(.+:[-\d. ]+,[-\d. ]+):([^:]*)", text):  # a path may contain colons
        return *parse_image_point(match[1]), parse_point(match[2])
    return *parse_image_point(text), None
