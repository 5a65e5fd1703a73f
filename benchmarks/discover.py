"""`discover` and `search`: the exported data set against annotations, time beside `segment`, and scaling.

python benchmarks/discover.py quality coco --out /tmp/dataset [--half b]
python benchmarks/discover.py duplicates coco/val2017
python benchmarks/discover.py overhead coco/val2017
python benchmarks/discover.py scale photos --model runs/tiny
python benchmarks/discover.py search photos
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import tyro
from PIL import Image, ImageEnhance, ImageOps
from pycocotools import mask as mask_codec
from pycocotools.coco import COCO

import slotrae
from slotrae.data.annotations.coco import find_coco_file
from slotrae.data.images.reader import read_image
from slotrae.data.photos import find_photos
from slotrae.evaluation.selection import select_images
from slotrae.pipelines.catalog.grouping import Grouping
from slotrae.pipelines.catalog.index import write_index
from slotrae.pipelines.catalog.records import RecordStore, compute_feature_id, load_catalog
from slotrae.pipelines.catalog.split import cluster_duplicates
from slotrae.pipelines.output_formats import COCO_FILE


def match_classes(exported: COCO, truth: COCO) -> dict[int, int]:
    """Return the true class by exported annotation id. Matching is one-to-one at IoU 0.5, by score, without crowds."""
    true_ids, classes = {image["file_name"]: id_ for id_, image in truth.imgs.items()}, {}
    for image_id, image in exported.imgs.items():
        unmatched = [each for each in truth.imgToAnns[true_ids[image["file_name"]]] if not each["iscrowd"]]
        for annotation in sorted(exported.imgToAnns[image_id], key=lambda each: -each["score"]):
            if not unmatched:
                break
            masks = [truth.annToRLE(each) for each in unmatched]
            overlaps = mask_codec.iou([exported.annToRLE(annotation)], masks, [0] * len(masks))[0]
            if overlaps.max() >= 0.5:
                classes[annotation["id"]] = unmatched.pop(overlaps.argmax())["category_id"]
    return classes


def measure_quality(
    data: Path, /, out: Path, model: str | None = None, half: str | None = None, min_score: float | None = None
) -> None:
    """Score the COCO file that `discover --groups 40` exports. Purity counts the matched instances."""
    paths = [item.path for item in select_images(data, needs_masks=True, half=half, limit=None).items]
    slotrae.discover(paths, out, model, groups=40, min_score=min_score)
    exported = COCO(out / COCO_FILE)
    classes, members = match_classes(exported, COCO(find_coco_file(data))), defaultdict(Counter)
    for annotation_id, true_class in classes.items():
        members[exported.anns[annotation_id]["category_id"]][true_class] += 1
    purity = sum(max(counts.values()) for counts in members.values()) / len(classes)
    print(f"{len(exported.imgs)} images, {len(exported.anns)} instances, {len(classes)} matched")
    print(f"share matched {len(classes) / len(exported.anns):.1%}, per image {len(classes) / len(exported.imgs):.2f}")
    print(f"purity {purity:.1%}; of a single group {max(Counter(classes.values()).values()) / len(classes):.1%}")


def measure_duplicates(directory: Path, /, model: str | None = None, count: int = 20) -> None:
    """How many altered copies are clustered with their originals, and whether different images stay apart."""
    alterations = {
        "original": lambda image: image,
        "half size": lambda image: image.reduce(2),
        "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
        "mirrored": ImageOps.mirror,
        "cropped to 80%": lambda image: ImageOps.crop(image, min(image.size) // 10),
    }
    paths = find_photos(directory)[:count]
    with TemporaryDirectory() as root:
        names = {f"{index}-{name}": f"{index}-{name}.jpg" for name in alterations for index in range(len(paths))}
        for index, path in enumerate(paths):
            for name, alter in alterations.items():
                alter(read_image(path)).save(Path(root, f"{index}-{name}.jpg"), quality=50)
        slotrae.discover(root, out := Path(root, "out"), model)
        embeddings = load_catalog(RecordStore(out), names, 0).embeddings
    labels = torch.tensor(cluster_duplicates(embeddings)).view(len(alterations), -1)
    vectors = embeddings.float().unflatten(0, labels.shape)
    print(f"{len(paths)} originals are in {len(labels[0].unique())} clusters")
    for name, row, altered in list(zip(alterations, labels, vectors, strict=True))[1:]:
        lowest = torch.cosine_similarity(altered, vectors[0]).min()
        print(f"{name}: {int((row == labels[0]).sum())} are with their originals; lowest similarity {lowest:.3f}")


def measure_cpu_seconds(function: Callable[..., object], *arguments: object) -> float:
    started = time.process_time()
    function(*arguments)
    return time.process_time() - started


def measure_overhead(directory: Path, /, model: str | None = None, count: int = 30) -> None:
    """CPU seconds of `segment` and `discover` with a loaded model. They take turns, so that load affects both alike."""
    loaded, paths, seconds = slotrae.SlotRAE.from_pretrained(model), find_photos(directory), Counter()
    for turn, batch in enumerate([paths[-2:], paths[:count:2], paths[1:count:2]]):  # the first is a warm-up
        for command in (slotrae.segment, slotrae.discover):
            with TemporaryDirectory() as out:
                seconds[command.__name__] += bool(turn) * measure_cpu_seconds(command, batch, out, loaded)
    print(f"{count} images: segment {seconds['segment']:.1f} s, discover {seconds['discover']:.1f} s")
    print(f"ratio {seconds['discover'] / seconds['segment']:.2f}")


def measure_scaling(
    directory: Path, /, model: str | None = None, counts: tuple[int, ...] = (600, 6000), min_score: float | None = None
) -> None:
    """CPU seconds and peak memory of the command, and of repeating it, which only exports again."""
    options = (["--model", model] if model else []) + ([] if min_score is None else ["--min-score", str(min_score)])
    for count in counts:
        with TemporaryDirectory() as root:
            (images := Path(root, "images")).mkdir()
            for index, path in enumerate(find_photos(directory)[:count]):
                (images / f"{index}{path.suffix}").symlink_to(path.absolute())
            command = [sys.executable, "-m", "slotrae", "discover", str(images), "--out", f"{root}/out", *options]
            for name in ("first", "repeated"):
                with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
                    _, status, usage = os.wait4(process.pid, 0)
                assert status == 0
                instance_count = len(json.loads(Path(root, "out", COCO_FILE).read_bytes())["annotations"])
                cost = f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 2**20:.2f} GiB"
                print(f"{count} images, {instance_count} instances, {name}: {cost}", flush=True)


def measure_search(directory: Path, /, model: str | None = None, instance_count: int = 1_000_000) -> None:
    """CPU seconds of `search` on an index of random descriptors, which repeats the records of a few real images."""
    loaded, paths = slotrae.SlotRAE.from_pretrained(model), find_photos(directory)[:4]
    with TemporaryDirectory() as out:
        slotrae.discover(paths, out, loaded)
        store = RecordStore(Path(out))
        real = load_catalog(store, {path.stem: path.name for path in paths}, 0)
        repeats = -(-instance_count // len(real.boxes))
        images = real.images + [image._replace(digest="0" * 32) for image in real.images] * (repeats - 1)
        descriptors = torch.empty(repeats * len(real.boxes), real.descriptors.shape[1], dtype=torch.half).normal_()
        offsets = torch.cat([real.offsets[:1], real.offsets.diff().repeat(repeats).cumsum(0)])
        catalog = replace(
            real, images=images, offsets=offsets, descriptors=descriptors, boxes=real.boxes.repeat(repeats, 1)
        )
        grouping = Grouping.fit(real.descriptors, 1, compute_feature_id(loaded))
        write_index(catalog, grouping, torch.ones(len(descriptors), dtype=torch.long), {})

        path, instance = next((path, each) for path in paths for each in loaded.find_instances(loaded.encode(path)))
        pixels = instance.mask.nonzero()
        point = pixels[len(pixels) // 2].flip(0).tolist()
        Image.open(path).save(new_path := Path(out, "new.png"))
        for name, query in {"a discovered image": path, "a new image": new_path}.items():
            seconds = [measure_cpu_seconds(slotrae.search, out, query, point, 11, loaded) for _ in range(5)]
            summary = f"first {seconds[0]:.2f} s, median {statistics.median(seconds):.2f} s"
            print(f"{len(descriptors)} instances of {len(images)} images, query in {name}: {summary}")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict(
        {
            "quality": measure_quality,
            "duplicates": measure_duplicates,
            "overhead": measure_overhead,
            "scale": measure_scaling,
            "search": measure_search,
        }
    )
