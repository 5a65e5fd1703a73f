"""`report.html`: a contact sheet for each group, in one page without scripts or external files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from torch import Tensor

from slotrae.pipelines.catalog.grouping import Assignment
from slotrae.pipelines.catalog.groups_file import Category
from slotrae.pipelines.catalog.records import THUMBNAIL_SIDE, Catalog, locate_instance

REPORT_FILE = "report.html"
_SAMPLE_COUNT, _OUTLIER_COUNT = 20, 5
_TEMPLATES = Environment(
    loader=PackageLoader("slotrae.pipelines.catalog"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class _Member(NamedTuple):
    image_name: str
    score: float
    similarity: float
    thumbnail: str


class _Section(NamedTuple):
    id: int
    category: Category | None  # None if the group is dropped
    instance_count: int
    image_count: int
    sample: list[_Member]
    outliers: list[_Member]


def write_report(
    path: Path,
    catalog: Catalog,
    assignment: Assignment,
    categories: Mapping[int, Category],
    group_count: int,
    min_score: float,
    terms: Sequence[str],
) -> None:
    sections = [_build_section(catalog, assignment, id_, categories.get(id_)) for id_ in range(1, group_count + 1)]
    page = _TEMPLATES.get_template("report.html").render(
        sections=sections,
        image_count=len(catalog.images),
        category_count=len(set(categories.values())),
        min_score=min_score,
        terms=terms,
        side=THUMBNAIL_SIDE,
    )
    path.write_bytes(page.encode(errors="replace"))  # file names may hold surrogate escapes


def _build_section(catalog: Catalog, assignment: Assignment, group_id: int, category: Category | None) -> _Section:
    def read_members(rows: Tensor) -> list[_Member]:
        members = []
        for row in rows.tolist():
            image_index, instance_index = locate_instance(catalog.offsets, row)
            image = catalog.images[image_index]
            annotation, _, thumbnail = catalog.store.read_record(image.stem).instances[instance_index]
            members.append(_Member(image.name, annotation["score"], float(assignment.similarities[row]), thumbnail))
        return members

    rows = (assignment.group_ids == group_id).nonzero()[:, 0]
    rows = rows[assignment.similarities[rows].argsort(descending=True, stable=True)]
    typical_count = len(rows) - min(_OUTLIER_COUNT, (len(rows) + 1) // 3)
    # Evenly spaced ranks, because the most typical members alone would overstate a group's purity.
    ranks = torch.linspace(0, typical_count - 1, min(_SAMPLE_COUNT, typical_count)).round().long()
    image_count = len(torch.searchsorted(catalog.offsets, rows, right=True).unique())
    sample, outliers = read_members(rows[ranks]), read_members(rows[typical_count:].flip(0))
    return _Section(group_id, category, len(rows), image_count, sample, outliers)
