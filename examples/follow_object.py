"""Follow the object under a pixel of a video's first frame, and print its centre in each frame as CSV.

python examples/follow_object.py clip.mp4 210 140
"""

from pathlib import Path

import tyro

from slotrae import SlotRAE, Tracker
from slotrae.data.video import read_frames


def main(video: Path, x: int, y: int, /, model: str | None = None) -> None:
    tracker, number = Tracker(SlotRAE.from_pretrained(model)), None
    print("seconds,x,y")
    for frame in read_frames(video, pixels=640 * 480):
        scene, scale = tracker.step(frame.picture), frame.size[0] / frame.picture.width
        if tracker.shot:  # a cut
            break
        if number is None:
            number = scene.at(x / scale, y / scale)
        if (scene.layout == number).any():
            print(f"{frame.time:.3f}", *(round(scale * value) for value in scene.centre(number)), sep=",")


if __name__ == "__main__":
    tyro.cli(main)
