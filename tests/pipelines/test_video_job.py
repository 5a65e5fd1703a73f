import csv
import signal
import sys
import threading
import weakref
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from support.videos import BLUE, RED, create_colour_model, draw_squares, write_video

import slotrae
from slotrae import SlotRAEError
from slotrae.cli import main
from slotrae.data.photos import find_photos
from slotrae.data.video import read_frames
from slotrae.pipelines import video_job
from slotrae.runtime import manifest

FRAMES = [draw_squares((RED, left, 4), (BLUE, 100 - left, 36)) for left in range(0, 48, 8)]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_frame_index(frames_directory):
    return list(csv.DictReader((frames_directory / "frames.csv").read_text().splitlines()))


def decode_video(path):
    with av.open(str(path)) as container:
        return [(frame.time, frame.to_image()) for frame in container.decode(video=0)]


def test_command_writes_labels_and_overlay_with_consistent_slot_numbers(tmp_path, capsys):
    create_colour_model().save_pretrained("model")
    write_video("clip.MOV", FRAMES)
    main(["segment", "clip.MOV", "--out", "out", "--model", "model"])
    assert capsys.readouterr().out.split() == ["out/clip.overlay.mp4", "out/clip.frames"]
    rows, overlay = read_frame_index(tmp_path / "out/clip.frames"), decode_video("out/clip.overlay.mp4")
    labels = [Image.open(f"out/clip.frames/{row['labels']}") for row in rows]
    assert len(labels) == len(overlay) == len(FRAMES) and {row["shot"] for row in rows} == {"0"}
    (number,) = {label_map.getpixel((8 * index + 12, 16)) for index, label_map in enumerate(labels)}
    assert all(str(number) in row["slots"].split() for row in rows) and number != labels[0].getpixel((112, 48))
    colors = np.array([image.getpixel((8 * index + 12, 16)) for index, (_, image) in enumerate(overlay)])
    assert np.ptp(colors, axis=0).max() < 25


def test_odd_sizes_and_variable_frame_times_are_kept(tiny_model, tmp_path):
    times = [500, 510, 700, 733, 1500, 1540]
    write_video("clip.mkv", [frame.resize((101, 57)) for frame in FRAMES], times)
    overlay, frames_directory = slotrae.segment("clip.mkv", "out", tiny_model).written
    expected = pytest.approx([(time - 500) / 1000 for time in times], abs=1e-3)
    assert [time for time, _ in decode_video(overlay)] == expected
    assert [float(row["seconds"]) for row in read_frame_index(frames_directory)] == expected
    assert Image.open(frames_directory / "000005.labels.png").size == (101, 57) and decode_video(overlay)[0][
        1
    ].size == (102, 58)


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (-90, False), (180, False), (0, True), (90, True)])
def test_rotated_video_is_read_upright(tmp_path, degrees, mirrored):
    write_video("clip.mp4", FRAMES[:1], prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    (frame,) = read_frames(tmp_path / "clip.mp4", 10**6)
    expected = np.asarray(FRAMES[0].rotate(degrees, expand=True), int)[:, :: -1 if mirrored else 1]
    assert frame.size == frame.picture.size and np.abs(expected - frame.picture).mean() < 2


def test_anamorphic_and_downscaled_video_is_labeled_at_display_size(tiny_model, monkeypatch):
    write_video(
        "clip.mp4", FRAMES[:2], prepare=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(2))
    )
    monkeypatch.setattr(video_job, "WORKING_PIXELS", 64 * 64)
    overlay, frames_directory = slotrae.segment("clip.mp4", "out", tiny_model).written
    assert Image.open(frames_directory / "000000.labels.png").size == (256, 64) and decode_video(overlay)[0][
        1
    ].size == (128, 32)


@pytest.mark.parametrize(("name", "options"), [("clip.mp4", {"movflags": "faststart"}), ("clip.mkv", {})])
def test_truncated_video_yields_decodable_frames(tmp_path, caplog, name, options):
    content = write_video(tmp_path / name, FRAMES * 10, **options).read_bytes()
    assert len(list(read_frames(tmp_path / name, 10**6))) == 60 and not caplog.text
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    assert 5 < len(list(read_frames(tmp_path / name, 10**6))) < 40
    assert "corrupt or truncated" in caplog.text


def test_corrupt_video_is_skipped_and_keeps_earlier_outputs(tiny_model, tmp_path):
    content = write_video(tmp_path / "clip.mp4", FRAMES).read_bytes()
    overlay, frames_directory = slotrae.segment("clip.mp4", "out", tiny_model).written
    (tmp_path / "clip.mp4").write_bytes(content[: len(content) // 2])  # its index was at the end
    with pytest.raises(SlotRAEError, match=r"clip\.mp4 is not a readable video"):
        slotrae.segment("clip.mp4", "out", tiny_model)
    FRAMES[0].save("a.png")
    result = slotrae.segment(["a.png", "clip.mp4"], "out", tiny_model)
    assert [path.name for path in (*result.written, *result.skipped)] == ["a.labels.png", "a.overlay.jpg", "clip.mp4"]
    assert len(decode_video(overlay)) == len(read_frame_index(frames_directory)) == len(FRAMES)


def test_unreadable_image_is_skipped_if_a_video_is_readable(tiny_model, tmp_path):
    (tmp_path / "a.png").write_text("<html>")
    result = slotrae.segment(["a.png", write_video("clip.mp4", FRAMES[:1])], "out", tiny_model)
    assert [path.name for path in (*result.skipped, *result.written)] == ["a.png", "clip.overlay.mp4", "clip.frames"]


def test_shorter_video_deletes_stale_frames_and_keeps_user_files(tiny_model):
    _, frames_directory = slotrae.segment(write_video("clip.mp4", FRAMES), "out", tiny_model).written
    (frames_directory / "notes.txt").touch()
    slotrae.segment(write_video("clip.mp4", FRAMES[:1]), "out", tiny_model)
    assert sorted(path.name for path in frames_directory.iterdir()) == ["000000.labels.png", "frames.csv", "notes.txt"]


def read_results(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_interrupted_rerun_keeps_old_results(tiny_model, tmp_path, monkeypatch):
    slotrae.segment(write_video("clip.mp4", FRAMES), "out", tiny_model)
    expected = read_results(tmp_path / "out")

    def interrupt_at_fourth_frame(*arguments):
        yield from list(read_frames(*arguments))[:3]
        raise KeyboardInterrupt

    monkeypatch.setattr(video_job, "read_frames", interrupt_at_fourth_frame)
    with pytest.raises(KeyboardInterrupt):
        slotrae.segment("clip.mp4", "out", tiny_model, slots=2)
    assert read_results(tmp_path / "out") == expected


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_interrupt_during_replacement_completes_it(tiny_model, monkeypatch):
    slotrae.segment(write_video("clip.mp4", FRAMES), "out", tiny_model)
    replace_file = manifest.replace_file

    def interrupt_at_third_frame(source, target):
        if target.name == "000002.labels.png":
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        replace_file(source, target)

    monkeypatch.setattr(manifest, "replace_file", interrupt_at_third_frame)
    with pytest.raises(KeyboardInterrupt):
        slotrae.segment("clip.mp4", "out", tiny_model, slots=2)
    assert len(slotrae.segment("clip.mp4", "out", tiny_model, slots=2).reused) == 1


def test_corrected_frame_is_kept_unless_overwrite(tiny_model):
    _, frames = slotrae.segment(write_video("clip.mp4", FRAMES[:2]), "out", tiny_model).written
    (corrected := frames / "000001.labels.png").write_bytes(b"corrected")
    assert slotrae.segment("clip.mp4", "out", tiny_model, slots=2).kept == [corrected]
    assert corrected.read_bytes() == b"corrected"
    assert slotrae.segment("clip.mp4", "out", tiny_model, slots=2, overwrite=True).kept == []
    assert Image.open(corrected).size == (128, 64)


def test_results_without_record_are_kept_whole(tiny_model, tmp_path):
    results = slotrae.segment(write_video("clip.mp4", FRAMES[:1]), "out", tiny_model).written
    (tmp_path / "out/.slotrae/clip.video").unlink()
    expected = read_results(tmp_path / "out")
    assert slotrae.segment(write_video("clip.mp4", FRAMES), "out", tiny_model).kept == results
    assert read_results(tmp_path / "out") == expected


def test_videos_with_one_stem_get_separate_results(tiny_model, tmp_path, caplog):
    first = slotrae.segment(write_video("clip.mp4", FRAMES[:2]), "out", tiny_model).written
    second = slotrae.segment(write_video("clip.mkv", FRAMES[:1]), "out", tiny_model).written
    assert (len(read_frame_index(first[1])), len(read_frame_index(second[1]))) == (2, 1)
    caplog.clear()
    FRAMES[0].save("out/a.png")
    assert find_photos(tmp_path / "out") == [tmp_path / "out/a.png"] and not caplog.text


@pytest.mark.filterwarnings("ignore:The ffv1 encoder did not use")
def test_video_wider_than_h264_allows_gets_reduced_overlay(tiny_model):
    overlay, frames = slotrae.segment(
        write_video("wide.mkv", [FRAMES[0].resize((20_000, 16))], codec="ffv1"), "out", tiny_model
    ).written
    assert Image.open(frames / "000000.labels.png").size == (20_000, 16)
    assert decode_video(overlay)[0][1].size == (16_384, 14)


@pytest.mark.parametrize("name", ["clip.mkv", "clip.mp4"])
def test_long_gap_is_shortened_only_in_overlay(tiny_model, name):
    write_video(name, FRAMES[:3], [0, 30_000_000, 30_001_000])
    overlay, frames = slotrae.segment(name, "out", tiny_model).written
    assert [float(row["seconds"]) for row in read_frame_index(frames)] == [0, 30_000, 30_001]
    assert [time for time, _ in decode_video(overlay)] == pytest.approx([0, 21_600, 21_601])


def test_metadata_that_is_not_utf8_is_ignored(tmp_path):
    path = write_video(tmp_path / "clip.avi", FRAMES[:2], prepare=lambda stream: stream.metadata.update(title="cafe!"))
    content = path.read_bytes()
    assert b"cafe!" in content
    path.write_bytes(content.replace(b"cafe!", "café!".encode("latin-1")))
    assert len(list(read_frames(path, 10**6))) == 2


# sRGB (220, 30, 30) in BT.2020 primaries and 10-bit limited-range YCbCr, with white at 203 cd/m2.
@pytest.mark.parametrize(("transfer", "ycbcr"), [(18, (375, 420, 692)), (16, (380, 458, 596))], ids=["HLG", "PQ"])
def test_hdr_is_converted_to_srgb(tmp_path, transfer, ycbcr):
    with av.open("hdr.mkv", "w") as container:
        stream, frame = container.add_stream("ffv1", 25), av.VideoFrame(64, 64, "yuv444p10le")
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 64, 64, "yuv444p10le"
        for target in (codec, frame):
            target.color_trc, target.color_primaries, target.colorspace, target.color_range = transfer, 9, 9, 1
        for plane, value in zip(frame.planes, ycbcr, strict=True):
            plane.update(np.full(plane.buffer_size // 2, value, "<u2").tobytes())
        container.mux(stream.encode(frame) + stream.encode())
    (decoded,) = read_frames(tmp_path / "hdr.mkv", 10**6)
    assert decoded.picture.getpixel((9, 9)) == pytest.approx((220, 30, 30), abs=10)


def test_frame_count_in_memory_is_bounded(tiny_model, monkeypatch):
    references, live_counts = [], []

    def read_and_count_frames(*arguments):
        for frame in read_frames(*arguments):
            references.append(weakref.ref(frame.picture))
            live_counts.append(sum(reference() is not None for reference in references))
            yield frame

    monkeypatch.setattr(video_job, "read_frames", read_and_count_frames)
    slotrae.segment(write_video("clip.mp4", FRAMES * 3), "out", tiny_model)
    assert len(live_counts) == 18 and max(live_counts) <= 4


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("segment clip.mp4 --out out --coco", "--coco is for images, and clip.mp4 is a video"),
        ("segment clip.mp4 --out out --cutouts", "--cutouts is for images"),
        ("segment clip.mp4 --out out --vectors", "--vectors is for images"),
        ("reconstruct clip.mp4 --out out", "only `segment` takes"),
        ("segment . --out out", "takes a video by its own name, such as clip.mp4"),
        ("segment missing.mp4 --out out", "missing.mp4 does not exist"),
        ("segment list.mp4 --out out", "list.mp4 is not a readable video"),
        ("segment sound.mp4 --out out", "sound.mp4 has no video stream"),
        ("segment clip.mp4 clip.overlay.mp4 --out .", "would overwrite an input"),
        ("segment links/clip.mp4 --out .", "would overwrite an input"),
    ],
)
def test_invalid_command_prints_one_line_and_writes_nothing(tiny_run, tmp_path, command, message):
    content = write_video(tmp_path / "clip.mp4", FRAMES[:1]).read_bytes()
    (tmp_path / "clip.overlay.mp4").write_bytes(content)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/clip.mp4").symlink_to(tmp_path / "clip.overlay.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile clip.mp4\n")
    with av.open("sound.mp4", "w") as container:
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        stream = container.add_stream("aac", 8000)
        container.mux(stream.encode(silence) + stream.encode())
    with pytest.raises(SystemExit) as exit_info:
        main([*command.split(), "--model", str(tiny_run)])
    assert message in exit_info.value.code and "\n" not in exit_info.value.code
    assert not (tmp_path / "out").exists() and (tmp_path / "clip.overlay.mp4").read_bytes() == content


def test_missing_extra_is_named(tiny_model, monkeypatch):
    write_video("clip.mp4", FRAMES[:1])
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(SlotRAEError, match=r"pip install '\.\[video\]'"):
        slotrae.segment("clip.mp4", "out", tiny_model)
