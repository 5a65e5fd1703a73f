import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from slotrae.segmentation.components import label_components, remove_specks


def test_components_are_4_connected_and_labels_may_be_missing():
    components, labels = label_components(np.array([[0, 3, 3], [3, 0, 0]]))
    assert components.tolist() == [[0, 2, 2], [3, 1, 1]] and labels.tolist() == [0, 0, 3, 3]


def test_a_speck_gets_the_label_of_its_longest_boundary_even_inside_another_speck():
    expected = np.zeros((12, 20), np.int16)
    expected[:, 10:], expected[10:] = 1, 2
    labels = expected.copy()
    labels[2:5, 9:12], labels[3, 10] = 2, 0
    expected[2:5, 9] = 1
    assert np.array_equal(remove_specks(labels, 10), expected)


@given(st.integers(0, 999), st.integers(1, 200), st.booleans())
def test_only_a_labels_largest_component_may_stay_small(seed, min_area, keep_labels):
    labels = np.random.default_rng(seed).integers(4, size=(9, 13))
    result = remove_specks(labels, min_area, keep_labels)
    if keep_labels:
        assert np.array_equal(np.unique(result), np.unique(labels))
    for label in np.unique(result):
        before, after = (np.bincount(ndimage.label(each == label)[0].ravel())[1:] for each in (labels, result))
        assert after.min() >= min(min_area, before.max())
