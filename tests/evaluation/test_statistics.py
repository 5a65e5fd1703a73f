import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slotrae.evaluation.statistics import compute_bootstrap_interval, run_paired_test


def test_interval_matches_the_normal_one_on_a_large_sample():
    values = np.random.default_rng(1).normal(30, 10, 400)
    margin = 1.96 * values.std() / 20
    assert compute_bootstrap_interval(values) == pytest.approx(
        (values.mean() - margin, values.mean() + margin), abs=0.1
    )


def test_one_value_has_no_interval():
    assert compute_bootstrap_interval([3.0]) is None


def test_paired_test_detects_a_gain_below_the_variance_between_images():
    generator = np.random.default_rng(2)
    second = generator.uniform(0, 100, 200)
    test = run_paired_test(second + generator.normal(0.5, 1, 200), second)
    assert test.p_value < 0.001
    assert 0 < test.interval[0] < test.difference < test.interval[1] < 1


def test_p_value_is_the_share_of_sign_patterns_as_extreme():
    assert run_paired_test([0.1, 0.2, 0.3, 0.7], [0] * 4).p_value == pytest.approx(2 / 16, abs=0.02)
    assert run_paired_test([1, 2, 3], [1, 2, 3]).p_value == 1


@settings(derandomize=True, deadline=None, max_examples=8)
@given(st.lists(st.tuples(st.floats(0, 100), st.floats(0, 100)), min_size=2, max_size=20))
def test_swapping_the_results_only_changes_the_sign(pairs):
    first, second = zip(*pairs, strict=True)
    forward, backward = run_paired_test(first, second), run_paired_test(second, first)
    assert (forward.difference, forward.p_value) == (-backward.difference, backward.p_value)
