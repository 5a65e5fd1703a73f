"""`search`: the instances that are most similar to one object, among those that `discover` found."""

import base64
import io
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from PIL import Image

from slotrae.config import check_range
from slotrae.data.annotations.polygons import contains_point
from slotrae.data.images.reader import read_reduced_image
from slotrae.data.images.writer import check_image_format, write_image
from slotrae.data.output_names import SEARCH_FILE
from slotrae.data.types import Box
from slotrae.drawing import draw_captioned_grid
from slotrae.errors import SettingsError
from slotrae.pipelines.batch_runner import WORKING_PIXELS
from slotrae.pipelines.catalog.index import SearchIndex
from slotrae.pipelines.catalog.records import (
    ImageRecord,
    InstanceRecord,
    RecordStore,
    build_record,
    compute_feature_id,
    decode_vector,
)
from slotrae.pipelines.model_loading import ModelArgument, load_model
from slotrae.pipelines.predictions import InstancePrediction
from slotrae.runtime.files import PathArgument, atomic_write, compute_file_digest
from slotrae.runtime.manifest import Manifest
from slotrae.runtime.output_policy import check_output_path
from slotrae.segmentation.instances import DEFAULT_MIN_SCORE
from slotrae.segmentation.prompts import Pixel, Prompt

MAX_MATCH_COUNT = 1000


@dataclass(frozen=True)
class Match:
    """One result of `search`.

    Attributes:
        image: The path of the image that has the instance.
        box: Its left, top, right and bottom, in pixels of that image.
        similarity: Its cosine similarity to the query, from -1 to 1.
        score: Its score as an instance.
        group: The id of its group.
        category: The name under which that group is exported; None if it is dropped.
    """

    image: Path
    box: Box
    similarity: float
    score: float
    group: int
    category: str | None


@dataclass(frozen=True)
class SearchResult:
    """The result of `search`.

    Attributes:
        matches: The instances, by descending similarity.
        sheet: The path of the contact sheet, which shows the query and then the matches.
    """

    matches: list[Match]
    sheet: Path


def search(
    out: PathArgument,
    image: PathArgument,
    point: tuple[float, float],
    count: int = 11,
    model: ModelArgument = None,
    *,
    sheet: PathArgument | None = None,
) -> SearchResult:
    """Find the instances in other images that are most similar to the object at a pixel, and draw them.

    Args:
        out: An output directory of `discover`.
        image: The query's image file. It need not be among the discovered images.
        point: The x and y of a pixel of the object.
        count: The number of matches, at most 1000.
        model: The model that `discover` used. It is loaded only if no stored instance is at `point`.
        sheet: The image file to write. None is `out/search.png`.

    Returns:
        The matches, and the path of their contact sheet.

    Raises:
        SlotRAEError: If `out` has no index, `image` cannot be read, no object is at `point`, `model` is another than
            that of `discover`, or the sheet cannot be written.
    """
    count, prompt, image = check_range("count", count, MAX_MATCH_COUNT), Prompt([point]), Path(image)
    index = SearchIndex(store := RecordStore(Path(out)))
    sheet_path = check_output_path(Path(out, SEARCH_FILE) if sheet is None else sheet, [image])
    check_image_format(sheet_path)

    query, same_images = None, index.find_images(compute_file_digest(image) or "")
    if same_images:
        record = store.read_record(index.get_stem(same_images[0]))
        prompt.check_bounds(record.size)
        query = _find_instance_at(record, prompt.points[0])
    query = query or _encode_query(model, image, prompt, index.feature_id)

    matches, thumbnails = [], [("query", query.thumbnail)]
    descriptor = torch.tensor(decode_vector(query.descriptor))
    for rank, (row, similarity) in enumerate(index.find_nearest(descriptor, count, same_images).items(), 1):
        source, (annotation, _, thumbnail) = index.read_instance(row)
        left, top, width, height = annotation["bbox"]
        box = (left, top, left + width, top + height)
        matches.append(Match(source, box, round(similarity, 3), annotation["score"], *index.get_group(row)))
        thumbnails.append((f"{rank}: {similarity:.2f}", thumbnail))

    cells = [(caption, Image.open(io.BytesIO(base64.b64decode(encoded)))) for caption, encoded in thumbnails]
    write_sheet = partial(write_image, draw_captioned_grid(cells))
    if sheet is not None:
        if sheet_path.exists() and index.find_images(compute_file_digest(sheet_path) or ""):
            raise SettingsError(f"sheet={sheet} is one of the searched images; choose another path")
        with atomic_write(sheet_path) as temporary_path:
            write_sheet(temporary_path)
    elif Manifest(Path(out)).publish_file(SEARCH_FILE, write_sheet).kept:
        raise SettingsError(f"{sheet_path} was modified, or slotrae did not write it; move it, or pass --sheet FILE")
    return SearchResult(matches, sheet_path)


def _find_instance_at(record: ImageRecord, point: Pixel) -> InstanceRecord | None:
    """Return the instance with the highest score among those that contain `point`."""
    return next((each for each in record.instances if contains_point(each.annotation["segmentation"], *point)), None)


def _encode_query(model: ModelArgument, path: Path, prompt: Prompt, feature_id: str) -> InstanceRecord:
    image, size = read_reduced_image(path, WORKING_PIXELS)
    prompt.check_bounds(size)
    model = load_model(model)
    if compute_feature_id(model) != feature_id:
        raise SettingsError("model has other features than the index; pass the --model that `slotrae discover` used")
    scene = model.encode(image, masks_only=True)
    for min_score in (DEFAULT_MIN_SCORE, 0):  # each further instance takes time to outline
        record = build_record(InstancePrediction(scene, model.find_instances(scene, min_score)), size)
        if instance := _find_instance_at(record, prompt.points[0]):
            return instance
    raise SettingsError(f"{path} has no instance at point={prompt.points[0]}; choose a pixel inside an object")
