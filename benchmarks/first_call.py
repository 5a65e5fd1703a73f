"""What `model.compile()` costs: the first call with nothing cached and in a later process, then other sizes and counts.

python benchmarks/first_call.py IMAGE
"""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import tyro
from PIL import Image
from torch._dynamo.utils import counters

from slotrae import SlotRAE
from slotrae.runtime import devices

CALLS = (((640, 480), 5), ((640, 480), 5), ((300, 900), 11), ((500, 500), None), ((1920, 700), 20))  # size, slots


def time_calls(path: Path) -> list[str]:
    model, cells = SlotRAE.from_pretrained(), []
    model.compile()
    for size, slots in CALLS:
        image = Image.open(path).resize(size)
        _, seconds = devices.measure_time(lambda p=image, s=slots: model.render(model.encode(p, s)), model.device)
        cells.append(f"{seconds:.2f} s, {counters['stats']['unique_graphs']} graphs")
    return cells


def main(path: Path, /) -> None:
    print("| Process |", " | ".join(f"{w}x{h}, {slots or 'any number of'} slots" for (w, h), slots in CALLS), "|")
    with TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        for title in ("First", "Later"):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                print(f"| {title} |", " | ".join(process.submit(time_calls, path).result()), "|", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
