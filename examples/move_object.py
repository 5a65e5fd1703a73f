"""Move the object at a pixel to another point, inpainting the background, and save the steps as a GIF.

python examples/move_object.py kitchen.jpg 210 140 --to 400 150 --out moved.gif
"""

from pathlib import Path

import numpy as np
import tyro

from slotrae import SlotRAE
from slotrae.runtime.output_policy import check_output_path


def main(
    image: Path, x: int, y: int, /, to: tuple[int, int], out: Path = Path("moved.gif"), model: str | None = None
) -> None:
    check_output_path(out, [image])
    loaded = SlotRAE.from_pretrained(model)
    selection = loaded.select(loaded.encode(image), [(x, y)])
    scene, slot = selection.scene, selection.slot
    points = np.linspace(scene.centre(slot), to, 6)[1:].tolist()
    frames = loaded.render([scene.move(slot, to=(left, top)) for left, top in points])
    scene.photo.save(out, save_all=True, append_images=frames, duration=200, loop=0)
    print(out)


if __name__ == "__main__":
    tyro.cli(main)
