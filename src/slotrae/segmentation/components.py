"""The connected components of a label map."""

import numpy as np
from numpy.typing import NDArray

Labels = NDArray[np.integer]


def label_components(labels: Labels) -> tuple[Labels, Labels]:
    """Return the index (H, W) of each pixel's 4-connected component in `labels` (H, W), and each component's label."""
    from scipy import ndimage  # slow to import, and `encode` does not need it

    components, component_labels = np.zeros(labels.shape, np.int32), list[int]()
    for label, window in enumerate(ndimage.find_objects(labels + 1)):
        if window is not None:
            numbers, count = ndimage.label(is_member := labels[window] == label)
            np.add(numbers, len(component_labels) - 1, out=components[window], where=is_member)
            component_labels += [label] * count
    return components, np.array(component_labels, labels.dtype)


def remove_specks(labels: Labels, min_area: float, keep_labels: bool = True) -> Labels:
    """Give each component of fewer than `min_area` pixels the label with which it shares the longest boundary.

    With `keep_labels`, the largest component of each label stays, however small it is.
    """
    components, component_labels = label_components(labels)
    areas = np.bincount(components.ravel())
    largest = np.zeros(labels.max() + 1, areas.dtype)
    np.maximum.at(largest, component_labels, areas)
    is_speck = areas < np.minimum(min_area, largest[component_labels] if keep_labels else largest.max())
    if not is_speck.any():
        return labels
    edges = [(each[:-1], each[1:], each[:-1] != each[1:]) for each in (components, components.T)]
    pairs = np.hstack([[first[differs], second[differs]] for first, second, differs in edges])
    specks, neighbors = np.hstack([pairs, pairs[::-1]])
    while is_speck.any():  # a speck that only specks surround is labeled after them
        is_voting = is_speck[specks] & ~is_speck[neighbors]
        votes = np.zeros((len(areas), len(largest)), np.int32)
        np.add.at(votes, (specks[is_voting], component_labels[neighbors[is_voting]]), 1)
        has_votes = votes.any(1)
        component_labels[has_votes] = votes[has_votes].argmax(1)
        is_speck &= ~has_votes
    return component_labels[components]
