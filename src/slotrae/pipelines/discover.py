"""`discover`: a directory of unlabelled images to groups of like objects, as COCO and YOLO data sets."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path

from filelock import FileLock, Timeout
from PIL import Image

from slotrae.config import check_range
from slotrae.data.output_names import DISCOVER_JOB, YOLO_DIRECTORY, find_common_root, get_relative_name
from slotrae.data.photos import to_paths
from slotrae.errors import DataError, SlotRAEError
from slotrae.hub.model_card import describe_terms
from slotrae.model import SlotRAE
from slotrae.pipelines.batch_runner import BatchResult, BatchRunner, report_files
from slotrae.pipelines.catalog.datasets import YOLO_FILE, LabelledDataset
from slotrae.pipelines.catalog.grouping import MAX_GROUP_COUNT
from slotrae.pipelines.catalog.groups_file import GROUPS_FILE
from slotrae.pipelines.catalog.index import write_index
from slotrae.pipelines.catalog.records import RECORD_FORMATS, Catalog, RecordStore, compute_feature_id, load_catalog
from slotrae.pipelines.catalog.report import REPORT_FILE, write_report
from slotrae.pipelines.catalog.split import split_images
from slotrae.pipelines.catalog.stored_groups import Groups, load_groups, load_or_fit_groups
from slotrae.pipelines.image_job import ImageJob
from slotrae.pipelines.model_loading import ModelArgument, load_model
from slotrae.pipelines.output_formats import COCO_FILE, create_coco_image_directory
from slotrae.pipelines.predictions import InstancePrediction, predict_instances, resolve_min_score
from slotrae.runtime.devices import DeviceArgument
from slotrae.runtime.files import PathArgument, normalize_path, translate_write_errors
from slotrae.runtime.manifest import Manifest, ManifestEntry
from slotrae.runtime.output_policy import check_output_directory, check_output_path, check_output_paths
from slotrae.segmentation.instances import DEFAULT_MIN_SCORE
from slotrae.training import distributed

log = logging.getLogger(__name__)


@dataclass
class DiscoverResult(BatchResult):
    """The result of `discover`. `written` has the report, `groups.json`, the COCO file and `data.yaml`.

    Attributes:
        categories: The number of exported instances, by the name of their category.
    """

    categories: dict[str, int] = field(default_factory=dict)


def discover(
    paths: PathArgument | Sequence[PathArgument],
    out: PathArgument,
    model: ModelArgument = None,
    groups: int | None = None,
    *,
    min_score: float | None = None,
    device: DeviceArgument = None,
    overwrite: bool = False,
) -> DiscoverResult:
    """Find the instances in images, group like ones, and export the groups as the categories of a data set.

    It writes `report.html`, `groups.json`, `annotations/instances_default.json` and `yolo/`. The same call resumes an
    interrupted job, applies edits of `groups.json`, and adds new images to the existing groups. Under `torchrun`, the
    processes divide the images.

    Args:
        paths: Image files, and directories to search recursively. The images of earlier calls stay while they exist.
        out: The output directory.
        model: A `SlotRAE`, a model directory or a hub id. None is the starter model.
        groups: The number of groups. None keeps the existing ones, or takes the square root of the instance count,
            up to 40.
        min_score: The lowest score to export, from 0 to 1. None is the default of `find_instances`.
        device: Where to load the model; by default the best one available.
        overwrite: Also replace files in `out` that slotrae did not write, or that were modified since. An edited
            `groups.json` is never replaced.

    Returns:
        The files that were written or kept, the inputs that were reused or skipped, and the categories' sizes.

    Raises:
        SlotRAEError: If no input can be read or has an instance, an output would overwrite an input, `out` is not
            writable, `groups.json` is invalid or would be lost, or a parameter is invalid.
    """
    groups = groups if groups is None else check_range("groups", groups, MAX_GROUP_COUNT)
    min_score = resolve_min_score(min_score)
    settings = {"min_score": min(min_score, DEFAULT_MIN_SCORE)}  # a higher threshold then needs no new encoding
    store = RecordStore(check_output_directory(out))
    device = distributed.init_process_group(device)

    def predict(model: SlotRAE, images: list[Image.Image], flags: set[str]) -> list[InstancePrediction]:
        return predict_instances(model, model.encode(images, masks_only=True), **settings)

    if not (paths := to_paths(paths)):
        raise DataError("paths is empty; expected at least one file or directory")
    job = ImageJob(DISCOVER_JOB, paths + store.list_sources(), predict, RECORD_FORMATS)
    _check_outputs(store.output_directory, job.sources)
    load_groups(store, groups)  # reports an error in groups.json before any slow step
    runner = BatchRunner([job], store.directory, overwrite=True)
    loaded_model = load_model(model, device)
    feature_id = compute_feature_id(loaded_model)
    load_groups(store, groups, feature_id)

    def export_results(shards: list[BatchResult]) -> DiscoverResult | SlotRAEError:
        result = DiscoverResult(
            skipped={path: reason for shard in shards for path, reason in shard.skipped.items()},
            reused=sorted(path for shard in shards for path in shard.reused),
        )
        stems = {source: stem for source, stem in runner.get_stems(job).items() if source not in result.skipped}
        try:
            if not stems:
                raise DataError(f"none of the inputs can be read: {result.skipped[job.sources[0]]}")
            catalog = load_catalog(store, _name_images(stems, job.roots[: len(paths)]), min_score)
            terms = describe_terms(loaded_model.provenance, model if isinstance(model, str | PathLike) else None)
            resolved_groups = load_or_fit_groups(catalog, groups, feature_id)
            _export_catalog(catalog, resolved_groups, min_score, terms, Manifest(Path(out), overwrite), result)
        except SlotRAEError as error:  # raised in every process
            return error
        return result

    with _lock_store(store) if distributed.is_main_process() else nullcontext():
        distributed.all_gather(None)  # every process has chosen the outputs' names before one writes
        shard = runner.run_jobs(loaded_model, settings, distributed.get_rank(), distributed.get_world_size())
        outcome = distributed.broadcast_from_main(partial(export_results, distributed.all_gather(shard)))
    if isinstance(outcome, SlotRAEError):
        raise outcome
    return outcome


def _check_outputs(output_directory: Path, sources: Sequence[Path]) -> None:
    for name in (REPORT_FILE, GROUPS_FILE, COCO_FILE, YOLO_FILE):
        check_output_path(output_directory / name)
    check_output_paths((output_directory / YOLO_DIRECTORY).glob("images/*/*"), sources)


def _name_images(stems: Mapping[Path, str], roots: Sequence[Path]) -> dict[str, str]:
    """Return each source's path from the inputs' common directory by its stem, in the order of those paths."""
    sources = {normalize_path(source): stem for source, stem in stems.items()}
    root = find_common_root([*map(normalize_path, roots), *{source.parent for source in sources}])
    return {sources[source]: get_relative_name(source, root) for source in sorted(sources)}


@contextmanager
def _lock_store(store: RecordStore) -> Iterator[None]:
    """The operating system releases the lock if the process dies."""
    with translate_write_errors(store.output_directory):
        store.state_directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(store.state_directory / "job.lock").acquire(blocking=False)
    except Timeout:
        raise DataError(f"another `discover` is writing to {store.output_directory}; wait for it, or stop it") from None
    with lock:
        yield


def _export_catalog(
    catalog: Catalog,
    groups: Groups,
    min_score: float,
    terms: Sequence[str],
    manifest: Manifest,
    result: DiscoverResult,
) -> None:
    """Write the outputs, and add them to `result`."""
    (grouping, categories), directory = groups, manifest.output_directory
    group_count = len(grouping.centroids)
    log.info("exporting %d instances of %d images in %d groups", len(catalog.boxes), len(catalog.images), group_count)
    assignment = grouping.assign_groups(catalog.descriptors)
    if not categories:
        log.warning("%s drops every group, so the data sets have no labels", directory / GROUPS_FILE)
    dataset, sizes = LabelledDataset(catalog, assignment.group_ids, categories), Counter(assignment.group_ids.tolist())
    for group_id, (_, name) in sorted(categories.items(), key=lambda item: item[1]):
        result.categories[name] = result.categories.get(name, 0) + sizes[group_id]

    def write_page(path: Path) -> None:
        write_report(path, catalog, assignment, categories, group_count, min_score, terms)

    write_index(catalog, grouping, assignment.group_ids, categories)
    report_files(result, manifest.publish_file(REPORT_FILE, write_page))
    result.written.append(directory / GROUPS_FILE)
    report_files(result, manifest.publish_file(COCO_FILE, dataset.write_coco, {"job": DISCOVER_JOB}))
    create_coco_image_directory(directory)
    files = manifest.publish_files(
        YOLO_DIRECTORY, ManifestEntry(""), partial(dataset.write_yolo, split_images(catalog))
    )
    report_files(result, files._replace(written=[path for path in files.written if path == directory / YOLO_FILE]))
