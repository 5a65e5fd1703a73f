"""Synthetic videos: coloured squares on a plain ground."""

from fractions import Fraction

import av
import torch
from PIL import Image

from slotrae import SlotRAE
from slotrae.presets import get_preset

RED, GREEN, BLUE, GREY = (220, 40, 40), (40, 190, 60), (50, 80, 230), (70, 70, 70)


def draw_squares(*placed, size=(128, 64), ground=GREY):
    """A frame with a 24 px square for each (colour, left, top)."""
    frame = Image.new("RGB", size, ground)
    for colour, left, top in placed:
        frame.paste(colour, (left, top, left + 24, top + 24))
    return frame


def create_colour_model():
    """Clusters the colours themselves, with a count that follows the frame, so that the right answer is known."""
    model = SlotRAE(
        get_preset("tiny").with_overrides({"slots.cues": 0, "slots.split": 0.1, "slots.zoom": 2}).model, "cpu"
    )
    swatches = torch.tensor([RED, GREEN, BLUE, GREY])[..., None, None].expand(-1, -1, 8, 8) / 255
    model.features.fit(model.features.extract(swatches))
    return model.eval()


def write_video(path, frames, times=None, prepare=lambda stream: None, codec="libx264", **options):
    """`times` are in milliseconds, by default 25 frames a second."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 25, options={"crf": "10", "g": "4"})
        settings = stream.codec_context
        settings.width, settings.height = frames[0].size
        settings.pix_fmt, settings.time_base = "yuv444p", Fraction(1, 1000)
        prepare(stream)
        for picture, time in zip(frames, times or range(0, 40 * len(frames), 40), strict=True):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = time, settings.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
