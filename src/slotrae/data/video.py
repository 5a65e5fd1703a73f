"""Reading a video's frames as a player shows them, and writing frames as MP4."""

import logging
import math
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from slotrae.data.types import Size
from slotrae.errors import DataError, summarize_error
from slotrae.runtime.extras import require_extra

log = logging.getLogger(__name__)

# Real containers only: FFmpeg would also follow a playlist that is named like a video, to other files or the network.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,asf,flv,ogg"
_TIME_BASE = Fraction(1, 90_000)  # MPEG's clock, which holds the usual frame rates exactly
_DEFAULT_FRAME_RATE = 25
_MAX_TICKS = 6 * 3600 * 90_000  # a frame's duration in MP4 is a signed 32-bit count, which holds 6.6 hours
_MAX_H264_SIDE = 16_384
_HDR_TRANSFERS = (16, 18)  # PQ and HLG, by their codes in ITU-T H.273
_WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3 and Display P3
_SRGB_TRANSFER, _SRGB_PRIMARIES = 13, 1
_BT601 = 6  # FFmpeg's code for the color matrix that PyAV converts with


class Frame(NamedTuple):
    """One decoded video frame.

    Attributes:
        picture: The upright sRGB image, possibly downscaled.
        size: The video's displayed width and height, before downscaling.
        time: Seconds since the first frame.
        rate: The video's mean frame rate, in frames per second.
    """

    picture: Image.Image
    size: Size
    time: float
    rate: Fraction


def import_pyav() -> Any:
    with require_extra("video", "video", DataError):
        import av
    return av


def read_frames(path: Path, pixels: int) -> Iterator[Frame]:
    """Decode a video into upright sRGB frames of one size, with square pixels.

    A corrupt or truncated video yields its decodable frames, and logs a warning.

    Args:
        path: The video file.
        pixels: The target pixel count. Frames are downscaled by an integer factor to less than four times this.

    Yields:
        The frames in display order.

    Raises:
        SlotRAEError: If the `video` extra is not installed, or `path` has no decodable video frame.
    """
    av = import_pyav()
    try:
        with path.open("rb") as file, av.open(file, container_options={"format_whitelist": _CONTAINERS}) as container:
            if not container.streams.video:
                raise DataError(f"{path} has no video stream; expected a video file")
            yield from _iter_display_frames(path, container, pixels)
    except (av.FFmpegError, OSError) as error:
        cause = error.strerror or summarize_error(error)
        raise DataError(f"{path} is not a readable video ({cause}); export or download it again") from None


@contextmanager
def open_video_writer(path: Path, size: Size, rate: Fraction) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yield a function that adds an image at a time in seconds. An odd side is padded by a pixel, as players require.

    A `size` beyond the encoder's limit is scaled down, and a gap of over six hours is shortened to that.
    """
    av = import_pyav()
    scale = min(1, _MAX_H264_SIDE / max(size))
    size = max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
    rate = min(max(rate, 1 / (_MAX_TICKS * _TIME_BASE)), 1 / _TIME_BASE)
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, options={"preset": "veryfast", "crf": "20", "bf": "0"})
        codec = stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in size)
        codec.pix_fmt, codec.colorspace, codec.time_base = "yuv420p", _BT601, _TIME_BASE
        last_timestamp, removed_ticks = -1, 0

        def mux_packets(packets: list[Any]) -> None:
            for packet in packets:
                packet.duration = round(1 / rate / _TIME_BASE)  # or players drop the last frame
                container.mux(packet)

        def add_frame(image: Image.Image, time: float) -> None:
            nonlocal last_timestamp, removed_ticks
            image = image if image.size == size else image.resize(size)
            padding = ((0, codec.height - image.height), (0, codec.width - image.width), (0, 0))
            frame = av.VideoFrame.from_ndarray(np.pad(np.asarray(image), padding, "edge"), "rgb24")
            ticks = round(time / _TIME_BASE)
            removed_ticks = max(removed_ticks, ticks - last_timestamp - _MAX_TICKS)
            last_timestamp = max(last_timestamp + 1, ticks - removed_ticks)
            frame.pts, frame.time_base = last_timestamp, _TIME_BASE
            mux_packets(stream.encode(frame))

        yield add_frame
        mux_packets(stream.encode())


def _iter_display_frames(path: Path, container: Any, pixels: int) -> Iterator[Frame]:
    stream = container.streams.best("video")
    rate = _to_fraction(stream.average_rate or stream.guessed_rate or _DEFAULT_FRAME_RATE)
    decode_errors: set[str] = set()
    frames = _decode_frames(container, stream, decode_errors)
    if (first_frame := next(frames, None)) is None:
        raise DataError(f"{path} has no frame that can be read; export or download it again")

    width, height = max(1, round(first_frame.width * _to_fraction(stream.sample_aspect_ratio or 1))), first_frame.height
    factor = max(1, min(math.isqrt(width * height // pixels), width, height))
    is_transposed, x_step, y_step = _get_orientation(first_frame)
    size, time, timestamp = (height, width) if is_transposed else (width, height), 0.0, first_frame.time
    reformatter = import_pyav().video.reformatter.VideoReformatter()  # reused: its HDR lookup table takes seconds
    options = {"width": width // factor, "height": height // factor, "format": "rgb24", "interpolation": "AREA"}
    for frame in chain([first_frame], frames):
        if frame is not first_frame:  # timestamps may be missing, or restart after a concatenation
            gap = frame.time - timestamp if frame.time is not None and timestamp is not None else 0
            time, timestamp = time + (gap if gap > 0 else float(1 / rate)), frame.time
        array = reformatter.reformat(frame, **options, **_get_color_conversion(frame)).to_ndarray()
        yield Frame(
            Image.fromarray((array.swapaxes(0, 1) if is_transposed else array)[::y_step, ::x_step]), size, time, rate
        )

    declared_duration = float((stream.duration or 0) * stream.time_base) or _read_duration_tag(stream)
    if decode_errors or time + max(0.5, 2 / float(rate)) < 0.9 * declared_duration:
        log.warning("%s is corrupt or truncated; used its decodable frames, up to %.1f s", path, time)


def _get_color_conversion(frame: Any) -> dict[str, int]:
    """The options that make FFmpeg tone-map HDR and convert a wide gamut. Ordinary video needs none."""
    if frame.color_trc in _HDR_TRANSFERS or frame.color_primaries in _WIDE_PRIMARIES:
        return {"dst_color_trc": _SRGB_TRANSFER, "dst_color_primaries": _SRGB_PRIMARIES}
    return {}


def _decode_frames(container: Any, stream: Any, decode_errors: set[str]) -> Iterator[Any]:
    """Yield the decodable frames, and add the errors of the others to `decode_errors`."""
    error_type = import_pyav().FFmpegError
    try:
        for packet in container.demux(stream):
            try:
                yield from packet.decode()
            except error_type as error:
                decode_errors.add(error.strerror)
    except error_type as error:
        decode_errors.add(error.strerror)


def _get_orientation(frame: Any) -> tuple[bool, int, int]:
    """Return, from the display matrix, whether the frame is transposed, and then the step (1 or -1) along x and y."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # 3x3, by rows
    is_transposed = abs(b) > abs(a)
    x_step, y_step = (c, b) if is_transposed else (a, d)
    return is_transposed, -1 if x_step < 0 else 1, -1 if y_step < 0 else 1


def _read_duration_tag(stream: Any) -> float:
    """Matroska stores a stream's duration only as a tag."""
    with suppress(ValueError):
        hours, minutes, seconds = map(float, stream.metadata.get("DURATION", "").split(":"))
        return 3600 * hours + 60 * minutes + seconds
    return 0.0


def _to_fraction(ratio: Any) -> Fraction:
    return Fraction(ratio.numerator, ratio.denominator)  # PyAV has a rational type of its own
