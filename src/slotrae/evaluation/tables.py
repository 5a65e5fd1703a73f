"""Converts a result to titled tables of text, for the terminal and for HTML."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Fields = Mapping[str, Any]


class MetricFormat(NamedTuple):
    label: str
    decimals: int


DISCOVERY_METRICS = {
    "mbo_i": MetricFormat("mBO_i", 1),
    "mbo_c": MetricFormat("mBO_c", 1),
    "miou": MetricFormat("mIoU", 1),
    "fg_ari": MetricFormat("FG-ARI", 1),
    "corloc": MetricFormat("CorLoc", 1),
}
OBJECT_GROUP_METRICS = {
    "mbo_i_small": MetricFormat("small (under 1% of the square)", 1),
    "mbo_i_medium": MetricFormat("medium (1 to 9%)", 1),
    "mbo_i_large": MetricFormat("large (9% or more)", 1),
    "mbo_i_shared_class": MetricFormat("shares its class with another", 1),
    "mbo_i_sole_of_class": MetricFormat("alone of its class", 1),
}
RECONSTRUCTION_METRICS = {
    "psnr": MetricFormat("PSNR", 2),
    "ssim": MetricFormat("SSIM", 3),
    "lpips": MetricFormat("LPIPS (VGG)", 3),
    "resnet": MetricFormat("ResNet-18 distance", 3),
    "fid": MetricFormat("FID", 2),
    "kid": MetricFormat("KID", 4),
    "cosine": MetricFormat("feature cosine", 3),
}
EDIT_METRICS = {
    "removal": MetricFormat("removal by click (%)", 1),
    "removal_sure": MetricFormat("by sure detections (%)", 1),
    "removal_box": MetricFormat("removal by box (%)", 1),
    "insertion": MetricFormat("insertion from slots, by click (%)", 1),
    "insertion_box": MetricFormat("insertion of pixels, by box (%)", 1),
    "hole_lpips": MetricFormat("LPIPS of a filled hole", 3),
    "pasted_lpips": MetricFormat("LPIPS behind a pasted object", 3),
}
EDIT_KINDS = {
    "removal": "removal by click",
    "removal_box": "removal by box",
    "insertion": "insertion from slots",
    "insertion_box": "insertion of pixels",
}
SELECTION_METRICS = {
    "iou_1_click": MetricFormat("IoU, 1 click", 1),
    "iou_best_candidate": MetricFormat("IoU, best candidate of 1 click", 1),
    "iou_2_clicks": MetricFormat("IoU, 2 clicks", 1),
    "iou_3_clicks": MetricFormat("IoU, 3 clicks", 1),
    "iou_box": MetricFormat("IoU, box", 1),
}
INSTANCE_METRICS = {"ap": MetricFormat("AP", 1), "ap50": MetricFormat("AP50", 1), "ar100": MetricFormat("AR100", 1)}
INSTANCE_IMAGE_METRICS = {"instance_recall": MetricFormat("recall, mean of images", 1)}
METRICS = DISCOVERY_METRICS | OBJECT_GROUP_METRICS | RECONSTRUCTION_METRICS | EDIT_METRICS | SELECTION_METRICS
METRICS |= INSTANCE_METRICS | INSTANCE_IMAGE_METRICS

_REFERENCES = {"ceiling": "decoder's ceiling", "thumbnail_4x4": "4x4 thumbnail", "thumbnail_2x2": "2x2 thumbnail"}
_EDIT_BASELINES = {"grey_fill": "grey fill", "cut_and_paste": "cut and paste", "biharmonic": "biharmonic"}
_SETTINGS = (
    *("data", "half", "limit", "images", "objects", "protocol", "model", "model_sha256", "backbone", "input_size"),
    *("mask_source", "most_saved_labels", "reconstruction_source", "instance_source", "covers", "slots", "steps"),
    *("seed", "device", "version"),
)


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()  # none for a list of names and values


def build_tables(result: Fields) -> Iterator[Table]:
    if "mbo_i" in result:
        yield _build_score_table(f"Object discovery, {result['protocol']} protocol", DISCOVERY_METRICS, result)
        yield _build_score_table("mBO_i by kind of object", OBJECT_GROUP_METRICS, result)
    if "psnr" in result:
        yield _build_reconstruction_table(result)
    if "edits" in result:
        yield from _build_edit_tables(result)
    if "selection" in result:
        yield _build_selection_table(result)
    if "ap" in result:
        yield _build_instance_table(result)
    if probe := result.get("probe"):
        yield _build_probe_table(probe)
    if efficiency := result.get("efficiency"):
        yield _build_efficiency_table(efficiency)
    if comparison := result.get("comparison"):
        yield _build_comparison_table(comparison)
    if left_out := result.get("left_out"):
        yield Table("Left out", [(reason, str(count)) for reason, count in left_out.items()])
    settings = [(key.replace("_", " "), str(result[key])) for key in _SETTINGS if result.get(key) is not None]
    yield Table("Settings", settings)


def format_result(result: Fields) -> str:
    blocks = []
    for table in build_tables(result):
        rows = [table.header, *table.rows] if table.header else table.rows
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        align = str.rjust if table.header else str.ljust
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(align, row[1:], widths[1:], strict=True)]).rstrip() for row in rows
        ]
        blocks.append("\n  ".join([table.title, *lines]))
    return "\n\n".join([*blocks, *(f"Note: {note}" for note in result.get("notes", []))])


def _format_number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def _format_interval(bounds: Sequence[float] | None, decimals: int) -> str:
    return " to ".join(_format_number(end, decimals) for end in bounds) if bounds else "-"


def _format_score_cells(metric: str, result: Fields) -> tuple[str, str, str]:
    label, decimals = METRICS[metric]
    return (
        label,
        _format_number(result.get(metric), decimals),
        _format_interval(result["intervals"].get(metric), decimals),
    )


def _build_score_table(title: str, metrics: Mapping[str, MetricFormat], result: Fields) -> Table:
    per_image = result["per_image"].values()
    rows = [
        (*_format_score_cells(metric, result), str(sum(metric in scores for scores in per_image))) for metric in metrics
    ]
    return Table(title, rows, ("", "score", "95% interval", "images"))


def _build_reconstruction_table(result: Fields) -> Table:
    references = [key for key in _REFERENCES if key in result]
    rows = [
        (
            *_format_score_cells(metric, result),
            *(_format_number(result[key].get(metric), decimals) for key in references),
        )
        for metric, (_, decimals) in RECONSTRUCTION_METRICS.items()
    ]
    header = ("", "score", "95% interval", *(_REFERENCES[key] for key in references))
    return Table("Reconstruction, centre square at 256 px", rows, header)


def _build_edit_tables(result: Fields) -> Iterator[Table]:
    def format_baselines(key: str, decimals: int) -> list[str]:
        return [_format_number(result.get(name, {}).get(key), decimals) for name in _EDIT_BASELINES]

    edits, per_image, changed = result["edits"], result["per_image"].values(), "pixels_changed_outside"
    rows = [
        (
            *_format_score_cells(metric, result),
            str(sum(metric in scores for scores in per_image)),
            *format_baselines(metric, decimals),
        )
        for metric, (_, decimals) in EDIT_METRICS.items()
    ]
    rows.append(("pixels changed outside", str(result[changed]), "-", "-", *format_baselines(changed, 0)))
    rows.append(("region of a removal (% of image)", _format_number(edits["removed_share"], 1), *"-" * 5))
    header = ("", "score", "95% interval", "cases", *_EDIT_BASELINES.values())
    yield Table(f"Edits, checked by {edits['judge']}", rows, header)
    for kind, reasons in edits["failures"].items():
        if reasons:
            yield Table(f"Why {EDIT_KINDS[kind]} failed", [(reason, str(count)) for reason, count in reasons.items()])


def _build_selection_table(result: Fields) -> Table:
    selection = result["selection"]
    rows = [
        (*_format_score_cells(metric, result), _format_number(selection["object_means"][metric], decimals))
        for metric, (_, decimals) in SELECTION_METRICS.items()
    ]
    title = f"Selection, {selection['selector']} selector{' (supervised)' if selection['supervised'] else ''}"
    return Table(title, rows, ("", "mean of images", "95% interval", f"mean of {selection['objects']} objects"))


def _build_instance_table(result: Fields) -> Table:
    instances = result["instances"]
    kept = "all instances" if instances["min_score"] is None else f"scores from {instances['min_score']:g}"
    rows = [
        *(_format_score_cells(metric, result) for metric in INSTANCE_METRICS | INSTANCE_IMAGE_METRICS),
        (f"matched at IoU 0.5, of {kept} (%)", _format_number(instances["precision"], 1), "-"),
        ("those matches, per image", _format_number(instances["matches_per_image"], 2), "-"),
    ]
    return Table(f"Class-agnostic masks of {instances['objects']} objects", rows, ("", "score", "95% interval"))


def _build_probe_table(probe: Fields) -> Table:
    rows = [
        ("class accuracy (%)", _format_number(probe["class_accuracy"], 1)),
        ("majority-class baseline (%)", _format_number(probe["commonest_class_accuracy"], 1)),
        ("position R^2", _format_number(probe["position_r2"], 3)),
        ("matched objects", str(probe["objects"])),
    ]
    return Table("Linear probes of slots", rows)


def _build_efficiency_table(efficiency: Fields) -> Table:
    seconds, memory = efficiency["training_seconds"], efficiency["peak_memory_bytes"]
    rows = [
        *((f"parameters, {part} (M)", f"{count / 1e6:.2f}") for part, count in efficiency["parameters"].items()),
        ("training time (h)", _format_number(None if seconds is None else seconds / 3600, 2)),
        *((f"latency, {stage} (ms)", f"{1000 * time:.1f}") for stage, time in efficiency["latency_seconds"].items()),
        (f"images per second, in batches of {efficiency['batch_size']}", f"{efficiency['photos_per_second']:.2f}"),
        (f"peak memory, {efficiency['memory_kind']} (GB)", _format_number(None if memory is None else memory / 1e9, 2)),
        ("hardware", efficiency["hardware"]),
    ]
    return Table("Efficiency", rows)


def _build_comparison_table(comparison: Fields) -> Table:
    rows = []
    for metric, test in comparison["metrics"].items():
        label, decimals = METRICS[metric]
        difference, interval = (
            f"{test['difference']:+.{decimals + 1}f}",
            _format_interval(test["interval"], decimals + 1),
        )
        rows.append(
            (
                f"mBO_i, {label}" if metric in OBJECT_GROUP_METRICS else label,
                difference,
                interval,
                f"{test['p_value']:.4f}",
            )
        )
    return Table(
        f"Paired test: this result minus {comparison['against']}", rows, ("", "difference", "95% interval", "p")
    )
