"""Train and score a list of settings at one budget, and print the table. Run it again to resume.

python benchmarks/ablations.py benchmarks/table4.toml IMAGES ANNOTATED --out DIR --steps N --seeds 0 1
"""

import hashlib
import math
import re
import statistics
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import tyro

import slotrae
from slotrae.evaluation.result import Result

MASK_COLUMNS = ("mbo_i", "mbo_c")


@dataclass(frozen=True)
class Row:
    name: str
    preset: str
    settings: dict


def read_rows(path: Path) -> list[Row]:
    """The file's `settings` hold for every row, and each `[[row]]` changes some. The first row is the reference."""
    plan = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    return [
        Row(row["name"], row.get("preset", plan["preset"]), plan.get("settings", {}) | row.get("settings", {}))
        for row in plan["row"]
    ]


def ablate(
    rows_file: Path,
    images: Path,
    annotated: Path,
    /,
    out: Path,
    steps: int,
    seeds: tuple[int, ...] = (0, 1),
    image_metrics: tuple[str, ...] = ("psnr", "ssim", "lpips", "fid"),
    pictures: int | None = None,
    cache: Path | None = None,
) -> None:
    """Train and score each row.

    Args:
        rows_file: The rows, such as benchmarks/table4.toml.
        images: Unlabelled images to train on.
        annotated: The data set to score on.
        out: The directory for the runs and their scores.
        steps: Training steps, the same for every row.
        seeds: Each row is trained once with each.
        image_metrics: The metrics of the reconstructions.
        pictures: Score the reconstructions of only this many images.
        cache: Where the rows share backbone features; by default inside the output directory.
    """
    rows = read_rows(rows_file)
    scoring_digest = hashlib.sha256(repr((annotated.resolve(), image_metrics, pictures)).encode()).hexdigest()[:8]
    results: dict[str, list[dict[str, Result]]] = {row.name: [] for row in rows}
    for seed in seeds:  # seed by seed, so that a study cut short still has every row
        for index, row in enumerate(rows):
            print(f"{row.name}, seed {seed}", file=sys.stderr)
            run = out / f"{index:02d}-{re.sub(r'[^a-z0-9]+', '-', row.name.lower()).strip('-')}-seed{seed}"
            model = slotrae.train(
                images, run, preset=row.preset, settings=row.settings, steps=steps, seed=seed, cache=cache or out
            )
            scores = {}
            for task, limit in (("discovery", None), ("reconstruction", pictures)):
                if not (saved := run / f"{task}-{scoring_digest}.json").exists():
                    slotrae.evaluate(annotated, model, tasks=task, limit=limit, image_metrics=image_metrics).save(saved)
                scores[task] = Result.load(saved)
            results[row.name].append(scores)
    print(format_table(results, [*MASK_COLUMNS, "cosine", *image_metrics]))


def format_table(results: dict[str, list[dict[str, Result]]], metrics: list[str]) -> str:
    columns = [format_column(metric, results) for metric in metrics]
    lines = [["Row", *metrics], ["---"] * (1 + len(metrics)), *zip(results, *columns, strict=True)]
    note = (
        "Means over seeds. * marks a difference from the first row of more than two standard errors, counting the "
        "spread between seeds (pooled over the rows) and between images. The others are within the noise."
    )
    if len(next(iter(results.values()))) < 2:
        note = "One seed cannot tell a difference from noise, so none is marked."
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + f"\n\n{note}"


def format_column(metric: str, results: dict[str, list[dict[str, Result]]]) -> list[str]:
    task = "discovery" if metric in MASK_COLUMNS else "reconstruction"
    runs = [[seed[task] for seed in seeds] for seeds in results.values()]
    if any(run.get(metric) is None for seeds in runs for run in seeds):
        return ["not measured"] * len(runs)
    values = [[run[metric] for run in seeds] for seeds in runs]
    count = len(values[0])
    seed_variance = 2 * statistics.fmean(map(statistics.variance, values)) / count if count > 1 else math.inf
    cells = []
    for seeds, scores in zip(runs, values, strict=True):
        mean = statistics.fmean(scores)
        error = math.sqrt(seed_variance + _compute_image_variance(metric, seeds, runs[0]))
        is_significant = abs(mean - statistics.fmean(values[0])) > 2 * error
        cells.append(f"{mean:.{1 if abs(mean) >= 2 else 3}f}{' *' if is_significant else ''}")
    return cells


def _compute_image_variance(metric: str, row: list[Result], reference: list[Result]) -> float:
    """The variance of the mean difference between two rows that comes from the choice of images."""
    differences = [
        statistics.fmean(
            result["per_image"][name][metric] - reference_result["per_image"][name][metric]
            for result, reference_result in zip(row, reference, strict=True)
        )
        for name, scores in reference[0]["per_image"].items()
        if metric in scores
    ]
    return statistics.variance(differences) / len(differences) if len(differences) > 1 else 0.0


if __name__ == "__main__":
    try:
        tyro.cli(ablate)
    except slotrae.SlotRAEError as error:
        sys.exit(f"ablations: {error}")
