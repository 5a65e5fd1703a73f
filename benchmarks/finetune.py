"""Fine-tunes the starter on drawn specimens under a microscope, and scores held-out ones before and after.

python benchmarks/finetune.py --out finetune [--minutes 10]
"""

from pathlib import Path

import numpy as np
import tyro
from PIL import Image, ImageDraw, ImageFilter

import slotrae
from slotrae.evaluation.comparison import compare

SIDE = 256
SCORES = ("mbo_i", "miou", "psnr", "ssim", "lpips")


def draw_specimen(seed: int) -> tuple[Image.Image, Image.Image]:
    """Three to six stained cells, each with a nucleus and a membrane, on a mottled ground; and their labels."""
    generator = np.random.default_rng(seed)
    background = generator.normal((225, 205, 220), 9, (12, 12, 3)).clip(0, 255).astype(np.uint8)
    image, labels = Image.fromarray(background).resize((SIDE, SIDE)), Image.new("L", (SIDE, SIDE))
    angles = np.linspace(0, 2 * np.pi, 60)
    for label in range(1, generator.integers(4, 8)):
        centre, radius = generator.uniform(30, SIDE - 30, 2), generator.uniform(22, 46)
        perturbation = sum(
            generator.uniform(0, 0.13) * np.cos(lobes * angles + generator.uniform(0, 7)) for lobes in (2, 3, 5)
        )
        outline = (
            centre + radius * (1 + perturbation)[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
        ).tolist()
        stain = generator.integers(60, 220, 3)
        draw, dark = ImageDraw.Draw(image), tuple(stain // 2)
        draw.polygon(outline, tuple(stain), dark, width=2)
        draw.circle((centre + generator.normal(0, radius / 7, 2)).tolist(), radius / 3.5, dark)
        ImageDraw.Draw(labels).polygon(outline, label)
    return image.filter(ImageFilter.GaussianBlur(0.7)), labels


def main(out: Path, minutes: float = 10, image_count: int = 300, held_out: int = 40, init: str = "starter") -> None:
    for directory in ("images", "held-out/images", "held-out/masks"):
        (out / directory).mkdir(parents=True, exist_ok=True)
    for seed in range(image_count):
        draw_specimen(seed)[0].save(out / "images" / f"{seed}.png")
    for seed in range(image_count, image_count + held_out):
        for directory, image in zip(("images", "masks"), draw_specimen(seed), strict=True):
            image.save(out / "held-out" / directory / f"{seed}.png")

    tuned = slotrae.train(out / "images", out / "run", init=init, minutes=minutes)
    options = {"tasks": ["discovery", "reconstruction"], "image_metrics": SCORES[2:]}
    before, after = (slotrae.evaluate(out / "held-out", model, **options) for model in (init, tuned))
    print(f"trained for {tuned.provenance['seconds']:.0f} s on {tuned.provenance['hardware']}")
    for score, test in compare(after, before).items():
        if score in SCORES:
            low, high = test.interval
            print(f"{score}: {before[score]:.3f} to {after[score]:.3f} (change {low:+.3f} to {high:+.3f})")


if __name__ == "__main__":
    tyro.cli(main)
