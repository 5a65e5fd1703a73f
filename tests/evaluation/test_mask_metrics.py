from itertools import combinations, permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from slotrae.data.annotations import Annotations
from slotrae.evaluation import PROTOCOLS
from slotrae.evaluation.ground_truth import prepare_ground_truth
from slotrae.evaluation.mask_metrics import compute_adjusted_rand_index, score_masks

# Truth (0 background, X both 1 and 2, v void), the objects' classes, and the predicted slots.
EXAMPLES = {
    "A": ("1122/1122/0033/0033", [1, 1, 2], "0001/0001/2222/2211"),
    "B": ("1100/1X20/0220/0000", [1, 2], "0011/0011/2111/2222"),
    "C": ("11v0/11v0/vvv0/2033", [1, 2, 2], "0000/0000/1111/1111"),
    "empty": ("0000/0000/0000/0000", [], "0011/0011/0011/0011"),
}
label_maps = arrays(np.int64, (4, 5), elements=st.integers(0, 3), fill=st.nothing())
seeded = settings(derandomize=True, deadline=None, max_examples=60)


def grid(text):
    return np.array([list(row) for row in text.split("/")])


def score(annotations, slots, protocol="oclf"):
    return score_masks(slots, prepare_ground_truth(annotations, PROTOCOLS[protocol]), PROTOCOLS[protocol]).values


def score_example(name, protocol, crowd=()):
    truth, classes, slots = EXAMPLES[name]
    cells, numbers = grid(truth), range(1, len(classes) + 1)
    masks = np.array([(cells == str(n)) | ((cells == "X") & (n <= 2)) for n in numbers], dtype=bool).reshape(-1, 4, 4)
    annotations = Annotations(masks, np.array(classes, dtype=int), np.isin(numbers, crowd), cells == "v", cells == "v")
    return score(annotations, grid(slots).astype(int), protocol)


def build_annotations(labels):
    return Annotations(labels == np.arange(1, 4)[:, None, None], np.array([0, 0, 1]), np.zeros(3, dtype=bool))


@pytest.mark.parametrize(
    ("example", "protocols", "expected"),
    [
        ("A", ["oclf", "spot", "slotdiffusion", "coda"], [0.444444, 0.541667, 0.416667, 0.285714]),
        ("B", ["oclf"], [0.714286, 0.5625, 0.714286, 1]),
        ("B", ["spot"], [0.714286, 0.714286, 0.714286, 1]),
        ("B", ["slotdiffusion", "coda"], [0.714286, 0.714286, 0.642857, 1]),
        ("C", ["oclf"], [0.422222, 0.633333, 0.355556, 0.8]),
        ("C", ["spot"], [0.291667, 0.4375, 0.25, 0.8]),
        ("C", ["slotdiffusion", "coda"], [0.422222, 0.633333, 0.405556, 0.8]),
    ],
)
def test_scores_equal_those_of_each_protocols_own_code(example, protocols, expected):
    for protocol in protocols:
        scores = score_example(example, protocol)
        assert [round(scores[name], 6) for name in ("mbo_i", "mbo_c", "miou", "fg_ari")] == expected


def test_corloc_needs_strictly_more_than_half():
    assert [score_example(name, "oclf")["corloc"] for name in "ABC"] == [1, 1, 1]
    assert score_example("C", "spot")["corloc"] == 0  # its best IoU is exactly 4/8


def test_image_without_objects():
    assert score_example("empty", "oclf") == score_example("empty", "spot") == {"fg_ari": 1}
    assert score_example("empty", "coda") == {"fg_ari": 1, "miou": 0.5}


def test_crowd_becomes_background_unless_the_protocol_keeps_it():
    assert score_example("B", "oclf", crowd=[2])["mbo_i"] == 1  # and no longer hides the pixel that it overlapped
    assert score_example("B", "spot", crowd=[2])["mbo_i"] == pytest.approx(5 / 7)


def test_void_of_the_object_map_counts_only_where_the_protocol_reads_it():
    void = np.array([[False, True]])
    annotations = Annotations(~void[None], np.array([0]), np.array([False]), np.zeros_like(void), void)
    scores = {name: score(annotations, np.zeros((1, 2), dtype=int), name)["mbo_i"] for name in PROTOCOLS}
    assert scores == {"oclf": 0.5, "spot": 0.5, "slotdiffusion": 1, "coda": 1}


def test_objects_that_share_a_class_are_scored_apart():
    scores = score_example("A", "oclf")
    assert (scores["mbo_i_shared_class"], scores["mbo_i_sole_of_class"]) == pytest.approx((1 / 2, 1 / 3))


def test_objects_are_scored_by_size():
    labels = np.zeros((100, 100), dtype=int)
    labels[0, :99], labels[1], labels[10:19] = 1, 2, 3  # just under 1%, 1% and 9%
    slots = labels.copy()
    slots[2], slots[20:47] = 2, 3
    scores = score(build_annotations(labels), slots)
    assert [scores[f"mbo_i_{size}"] for size in ("small", "medium", "large")] == [1, 0.5, 0.25]


def test_rand_index_does_not_overflow_on_large_masks():
    assert compute_adjusted_rand_index(np.array([[3, 1], [1, 3]]) * 10**7) == pytest.approx(0.25)


@seeded
@given(label_maps, label_maps)
def test_scores_equal_their_definitions(labels, slots):
    labels[0, :3] = 1, 2, 3
    iou = np.array(
        [
            [((labels == m) & (slots == k)).sum() / ((labels == m) | (slots == k)).sum() for k in range(4)]
            for m in (1, 2, 3)
        ]
    )
    pairs = combinations(zip(labels[labels > 0], slots[labels > 0], strict=True), 2)
    in_truth, in_slots = np.array([(a[0] == b[0], a[1] == b[1]) for a, b in pairs]).T
    chance = in_truth.mean() * in_slots.mean()
    best = (in_truth.mean() + in_slots.mean()) / 2

    scores = score(build_annotations(labels), slots)
    assert scores["mbo_i"] == pytest.approx(iou.max(axis=1).mean())
    assert scores["miou"] == pytest.approx(max(iou[[0, 1, 2], order].mean() for order in permutations(range(4), 3)))
    assert scores["fg_ari"] == pytest.approx(((in_truth & in_slots).mean() - chance) / (best - chance) if best else 1)


@seeded
@given(label_maps, label_maps, st.permutations(range(6)), st.sampled_from(list(PROTOCOLS)))
def test_slot_numbers_do_not_matter(labels, slots, renumbered, protocol):
    annotations = build_annotations(labels)
    assert score(annotations, np.take(renumbered, slots), protocol) == pytest.approx(
        score(annotations, slots, protocol)
    )
