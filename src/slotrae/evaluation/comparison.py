"""The paired test between two results on the same images."""

from collections.abc import Collection
from pathlib import Path

from slotrae.errors import DataError
from slotrae.evaluation.result import Result
from slotrae.evaluation.statistics import PairedTest, run_paired_test
from slotrae.evaluation.tables import METRICS


def compare(first: Result | str | Path, second: Result | str | Path) -> dict[str, PairedTest]:
    """Run a paired test of `first` minus `second`, image by image.

    Args:
        first: A result, or the path of a saved one.
        second: Likewise, on the same images and with the same protocol.

    Returns:
        A test for each per-image metric that both results have, such as "mbo_i" or "psnr".

    Raises:
        DataError: The results differ in images, objects or protocol, or share no metric.
    """
    first, second = (each if isinstance(each, Result) else Result.load(each) for each in (first, second))
    first_scores, second_scores = first["per_image"], second["per_image"]
    check_comparable(second, first_scores.keys(), first["protocol"] if _has_mask_scores(first) else None)
    if extra := first_scores.keys() - second_scores.keys():
        raise _build_mismatch_error(extra)
    for name, scores in first_scores.items():
        if "objects" in scores and second_scores[name].get("objects", scores["objects"]) != scores["objects"]:
            raise DataError(f"the two results have different objects in {name!r}; score both on the same annotations")

    tests = {}
    for metric in METRICS:
        if names := sorted(
            name for name in first_scores if metric in first_scores[name] and metric in second_scores[name]
        ):
            tests[metric] = run_paired_test(
                *([side[name][metric] for name in names] for side in (first_scores, second_scores))
            )
    if not tests:
        raise DataError("the two results have no per-image metric in common; run both with the same --tasks")
    return tests


def check_comparable(other: Result, names: Collection[str], protocol: str | None) -> None:
    """Run the checks that need no scores, so that a mismatch is reported before a long run starts."""
    if protocol is not None and _has_mask_scores(other) and other["protocol"] != protocol:
        raise DataError(f"cannot pair protocol {protocol} with {other['protocol']}; score both by the same one")
    if missing := other["per_image"].keys() - set(names):
        raise _build_mismatch_error(missing)


def _has_mask_scores(result: Result) -> bool:
    return any("fg_ari" in scores for scores in result["per_image"].values())


def _build_mismatch_error(names: Collection[str]) -> DataError:
    return DataError(
        f"{len(names)} images, such as {min(names)!r}, are in only one of the two results; "
        "score both on the same data, with the same --half and --limit"
    )
