"""The table of output formats."""

import inspect
from pathlib import Path

import numpy as np
import pytest
from support.shapes import create_shapes_image

from slotrae import cli, segment
from slotrae.data.output_names import SEGMENT_JOB, parse_result_name
from slotrae.data.photos import find_photos
from slotrae.pipelines.output_formats import SEGMENT_FORMATS, FileFormat

FLAGS = [output_format.flag for output_format in SEGMENT_FORMATS if output_format.flag]

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools


@pytest.fixture(autouse=True)
def source_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_shapes_image(0)[0].save("a.png")


@pytest.mark.parametrize("flag", FLAGS)
def test_each_flag_adds_outputs_that_are_never_read_as_inputs(model, flag):
    assert flag in inspect.signature(cli.segment).parameters
    default_outputs = segment("a.png", ".", model).written
    assert set(segment("a.png", ".", model, **{flag: True}).written) > set(default_outputs)
    assert find_photos(".") == [Path("a.png")]


def test_each_file_format_has_a_registered_suffix():
    for output_format in SEGMENT_FORMATS:
        if isinstance(output_format, FileFormat):
            assert parse_result_name(f"a{output_format.suffix}") == ("a", SEGMENT_JOB), "add it to _JOB_BY_SUFFIX"


def test_new_format_is_resumed_and_protected_like_the_others(model, monkeypatch):
    def write_slots(prediction, size, path):
        np.save(path, prediction.scene.slots.numpy())

    formats = [*SEGMENT_FORMATS, FileFormat(".slots.npy", write_slots)]
    monkeypatch.setattr("slotrae.pipelines.segment.SEGMENT_FORMATS", formats)
    path = segment("a.png", "out", model, slots=3).written[-1]
    assert path == Path("out/a.slots.npy") and len(np.load(path)) == 3
    assert segment("a.png", "out", model, slots=3).reused == [Path("a.png")]
    path.write_bytes(b"modified")
    assert segment("a.png", "out", model, slots=2).kept == [path]
