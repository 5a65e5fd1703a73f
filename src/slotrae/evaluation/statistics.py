"""Uncertainty of a mean over images: bootstrap intervals and a paired test."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

RESAMPLE_COUNT = 2000
_BATCH_SIZE = 100  # resamples held in memory at a time


@dataclass(frozen=True)
class PairedTest:
    """The comparison of one metric between two results.

    Attributes:
        difference: The mean over images of the first result's score minus the second's.
        interval: Its 95% bootstrap interval, or None for a single image.
        p_value: Of a two-sided sign-flip test.
        images: The number of images that have the metric in both results.
    """

    difference: float
    interval: tuple[float, float] | None
    p_value: float
    images: int


def compute_bootstrap_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Return the 95% percentile interval of the mean, with a fixed seed; None for fewer than two `values`."""
    if len(values) < 2:
        return None
    low, high = stats.bootstrap(
        (values,), np.mean, n_resamples=RESAMPLE_COUNT, batch=_BATCH_SIZE, method="percentile", rng=0
    ).confidence_interval
    return float(low), float(high)


def run_paired_test(first: Sequence[float], second: Sequence[float]) -> PairedTest:
    """Sign-flip test: under the null hypothesis, each image's difference has either sign with equal probability."""
    differences, generator = np.subtract(first, second), np.random.default_rng(0)
    test = stats.monte_carlo_test(
        differences,
        lambda size: generator.choice([-1.0, 1.0], size) * differences,
        lambda sample, axis: np.abs(sample.sum(axis)),
        n_resamples=RESAMPLE_COUNT,
        batch=_BATCH_SIZE,
        alternative="greater",
    )
    interval = compute_bootstrap_interval(differences.tolist())
    return PairedTest(float(differences.mean()), interval, float(test.pvalue), len(differences))
