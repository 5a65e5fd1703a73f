"""The masks that `segment` writes, beside its other settings and training-free linkage given the same advantages.

python benchmarks/masks.py coco [--model M] [--half b]
"""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
import tyro
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from tqdm import tqdm

from slotrae import SlotRAE, evaluate
from slotrae.data.output_names import LABELS_SUFFIX
from slotrae.drawing import create_label_image
from slotrae.evaluation.comparison import compare
from slotrae.evaluation.selection import get_half, select_images
from slotrae.segmentation.refinement import compute_label_map

SCORES = ("mbo_i", "mbo_c", "miou", "mbo_i_shared_class")


def compute_linkage_masks(features: torch.Tensor, grid: tuple[int, ...], count: int) -> torch.Tensor:
    """Soft masks (K, h, w): every token (N, C) is clustered, and then shared among the nearest cluster means."""
    unit = F.normalize(features.float(), dim=-1)
    distances = squareform((1 - unit @ unit.T).clamp(min=0).double(), checks=False)
    labels = torch.from_numpy(fcluster(linkage(distances, "average"), count, "maxclust") - 1).long()
    return (20 * F.normalize(F.one_hot(labels).T.float() @ unit, dim=-1) @ unit.T).softmax(0).unflatten(1, grid)


def main(data: Path, /, model: str | None = None, half: str | None = None) -> None:
    loaded = SlotRAE.from_pretrained(model)
    backbone, cache = loaded.features.backbone.forward, {}  # the settings share an image's two passes of the backbone

    def forward_cached(pixels: torch.Tensor) -> torch.Tensor:
        if (area := pixels.numel()) not in cache:
            cache[area] = backbone(pixels)
        return cache[area]

    loaded.features.backbone.forward = forward_cached
    counts = defaultdict(list)
    with TemporaryDirectory() as directory:
        for item in tqdm(select_images(data, needs_masks=True, half=half, limit=None).items):
            cache.clear()
            scene = loaded.encode(item.path)
            clustered = compute_linkage_masks(cache[max(cache)][0].cpu(), scene.masks.shape[1:], len(scene))
            layouts = {
                "default": scene.layout,
                "7 slots": loaded.encode(item.path, slots=7).layout,
                "fast": loaded.encode(item.path, fast=True).layout,
                "linkage": compute_label_map(clustered, scene.photo),
            }
            for name, layout in layouts.items():
                counts[name].append(len(layout.unique()))
                Path(directory, name).mkdir(exist_ok=True)
                create_label_image(layout, scene.photo.size).save(
                    Path(directory, name, item.name + LABELS_SUFFIX), compress_level=1
                )
        results = {name: evaluate(data, masks=Path(directory, name), half=half) for name in counts}

    print(
        "| Masks | Slots | mBO_i | mBO_c | mIoU | mBO_i, shared class | mBO_i on half a / b | Default's lead in mBO_i |"
    )
    for name, result in results.items():
        scored = [
            (get_half(image_name), each["mbo_i"]) for image_name, each in result["per_image"].items() if "mbo_i" in each
        ]
        halves = [f"{fmean(score for part, score in scored if part == each):.1f}" for each in half or "ab"]
        test = compare(results["default"], result)["mbo_i"]
        difference = f"{test.difference:.1f} ({test.interval[0]:.1f} to {test.interval[1]:.1f})"
        scores = [f"{result[score]:.1f}" for score in SCORES]
        print("|", " | ".join([name, f"{fmean(counts[name]):.2f}", *scores, " / ".join(halves), difference]), "|")


if __name__ == "__main__":
    tyro.cli(main)
