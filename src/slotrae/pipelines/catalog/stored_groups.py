"""Decides whether an output directory keeps its groups or gets new ones."""

import logging
from typing import NamedTuple

from slotrae.errors import SettingsError
from slotrae.pipelines.catalog.grouping import Grouping
from slotrae.pipelines.catalog.groups_file import GROUPS_FILE, Category, GroupsFile
from slotrae.pipelines.catalog.records import Catalog, RecordStore

log = logging.getLogger(__name__)


class Groups(NamedTuple):
    grouping: Grouping
    categories: dict[int, Category]
    """By the id of each group that is exported."""


def load_groups(store: RecordStore, count: int | None, feature_id: str | None = None) -> Groups | None:
    """Return the stored groups, or None if new ones are needed. Raise if those would discard the user's edits."""
    if (groups_file := GroupsFile.read(path := store.output_directory / GROUPS_FILE)) is None:
        return None
    if (grouping := Grouping.load(store.state_directory, groups_file.grouping)) is None:
        conflict = f"its centroids are missing from {store.state_directory}; restore them"
    elif count not in (None, grouping.requested_count, len(grouping.centroids)):
        conflict = f"groups={count} differs from its {len(grouping.centroids)}; omit --groups"
    elif feature_id not in (None, grouping.feature_id):
        conflict = "its groups are of a model with other features; pass that --model"
    else:
        return Groups(grouping, groups_file.resolve_categories(len(grouping.centroids)))
    group_count = len(grouping.centroids if grouping else groups_file.groups)
    if groups_file != GroupsFile.create(groups_file.grouping, group_count):
        raise SettingsError(f"{path} has edits, and {conflict}, or move the file away to make new groups")
    return None


def load_or_fit_groups(catalog: Catalog, count: int | None, feature_id: str) -> Groups:
    """Reads `groups.json` again, since the user may have edited it while the images were encoded."""
    if stored := load_groups(catalog.store, count, feature_id):
        return stored
    grouping = Grouping.fit(catalog.descriptors, count, feature_id)
    if count and count > len(grouping.centroids):
        log.warning("the instances form only %d groups, not groups=%d", len(grouping.centroids), count)
    grouping.save(catalog.store.state_directory)
    groups_file = GroupsFile.create(grouping.id, len(grouping.centroids))
    groups_file.write(catalog.store.output_directory / GROUPS_FILE)
    return Groups(grouping, groups_file.resolve_categories(len(grouping.centroids)))
