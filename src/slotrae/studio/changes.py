"""The schema of the page's requests. Coordinates are in pixels of the image."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

MAX_STROKE_POINTS = 4096
_MAX_COORDINATE = 1e7

Coordinate = Annotated[float, Field(ge=-_MAX_COORDINATE, le=_MAX_COORDINATE)]
Point = tuple[Coordinate, Coordinate]
Mode = Literal["replace", "add", "subtract"]


class Click(BaseModel):
    kind: Literal["click"] = "click"
    point: Point
    mode: Mode = "replace"
    unit: Literal["prompt", "object", "part"] = "prompt"
    """Whether `point` goes to `SlotRAE.select`, `Scene.object_at` or `Scene.at`."""


class SelectBox(BaseModel):
    kind: Literal["box"] = "box"
    box: tuple[Coordinate, Coordinate, Coordinate, Coordinate]
    mode: Mode = "replace"


class Stroke(BaseModel):
    kind: Literal["stroke"] = "stroke"
    points: Annotated[list[Point], Field(min_length=1, max_length=MAX_STROKE_POINTS)]
    radius: Annotated[float, Field(gt=0, le=_MAX_COORDINATE)]
    mode: Literal["add", "subtract"] = "add"


class Cycle(BaseModel):
    kind: Literal["cycle"] = "cycle"
    offset: Literal[-1, 1] = 1


class Deselect(BaseModel):
    kind: Literal["deselect"] = "deselect"
    point: Point | None = None
    """Deselect only the connected component at this point."""


class Remove(BaseModel):
    kind: Literal["remove"] = "remove"


class Move(BaseModel):
    kind: Literal["move"] = "move"
    by: Point
    own_pixels: bool = True


class Resize(BaseModel):
    kind: Literal["resize"] = "resize"
    factor: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    anchor: Point | None = None
    """The point that stays fixed; by default the selection's centre."""
    own_pixels: bool = True


class Add(BaseModel):
    """Add the selection of image `source`, so that its point `anchor` lands on `at`."""

    kind: Literal["add"] = "add"
    source: str
    source_revision: int
    anchor: Point
    at: Point
    own_pixels: bool = True


class Copy(BaseModel):
    kind: Literal["copy"] = "copy"


class Paste(BaseModel):
    kind: Literal["paste"] = "paste"
    own_pixels: bool = True


class Split(BaseModel):
    kind: Literal["split"] = "split"
    slots: int | None


class Reseed(BaseModel):
    kind: Literal["reseed"] = "reseed"


class UndoRedo(BaseModel):
    kind: Literal["undo", "redo"]


class Close(BaseModel):
    kind: Literal["close"] = "close"


SelectionChange = Click | SelectBox | Stroke | Cycle | Deselect
Edit = Remove | Move | Resize | Add | Paste | Split | Reseed
Change = SelectionChange | Edit | Copy | UndoRedo | Close


class ChangeRequest(BaseModel):
    revision: int
    """The revision of the image that this change follows."""
    change: Annotated[Change, Field(discriminator="kind")]


class DownloadRequest(BaseModel):
    revision: int


class ListingRequest(BaseModel):
    version: int = -1
    """The version of the listing that the page already has."""
    wait: bool = False
