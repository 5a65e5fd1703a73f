"""The parts of a COCO file that scoring reads, checked as they are loaded."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, ValidationError

from slotrae.errors import DataError

MAX_FILE_BYTES = 2 * 2**30  # four times COCO's train2017; reading takes several times as much memory

# Tools write ids as 7, 7.0, "7" or a name; numbers are tried first so that the first three are one id.
CocoId = Annotated[int | str, Field(union_mode="left_to_right")]


class RunLengths(BaseModel):
    size: tuple[int, int]  # (H, W)
    counts: list[NonNegativeInt] | str


class CocoImage(BaseModel):
    id: CocoId
    file_name: str
    width: int | None = None
    height: int | None = None


class CocoAnnotation(BaseModel):
    image_id: CocoId
    category_id: CocoId
    segmentation: list[list[FiniteFloat]] | RunLengths | None = None
    iscrowd: bool | None = None
    # Only hints, so a value of another type is no error.
    area: Annotated[float | Any, Field(union_mode="left_to_right")] = None
    attributes: Any = None

    @property
    def is_from_cvat(self) -> bool:
        return isinstance(self.attributes, dict) and "occluded" in self.attributes

    @property
    def is_crowd(self) -> bool:
        """CVAT has no crowds: it sets `iscrowd` on every object that it stores as RLE."""
        return bool(self.iscrowd) and not self.is_from_cvat


class CocoFile(BaseModel):
    images: list[CocoImage]
    annotations: list[CocoAnnotation]


def read_coco_file(path: Path) -> CocoFile:
    return read_coco_json(path, CocoFile, "instance")


def read_coco_json[Schema: BaseModel](path: Path, schema: type[Schema], kind: str) -> Schema:
    """A top-level list, which a results file has, is read as `annotations`."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DataError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB; split it into several files")
        content = json.loads(path.read_bytes())
        return schema.model_validate({"annotations": content} if isinstance(content, list) else content)
    except ValidationError as error:
        first = error.errors()[0]
        location = ".".join(str(step) for step in first["loc"][:3]) or "top level"
        raise DataError(f"{path} is not a COCO {kind} file ({location}: {first['msg']}); export it as COCO") from error
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"cannot read {path} as JSON ({error}); export it again") from error
