import threading
from contextlib import contextmanager

import pytest
from PIL import Image
from support.shapes import create_shapes_image

from slotrae.studio.launch import serve_studio


@pytest.fixture
def studio_url(tiny_model):
    with serve_studio(model=tiny_model) as (url, _):
        yield url


@pytest.fixture
def pause_model(studio_url, tiny_model, monkeypatch):
    """Returns a context manager, inside which the server blocks in the named method of the model."""

    @contextmanager
    def pause_model(method_name="render"):
        resumed, method = threading.Event(), getattr(tiny_model, method_name)

        def call_when_resumed(*arguments, **options):
            resumed.wait()
            return method(*arguments, **options)

        monkeypatch.setattr(tiny_model, method_name, call_when_resumed)
        try:
            yield
        finally:
            resumed.set()

    return pause_model


@pytest.fixture
def two_image_paths(tmp_path):
    paths = tmp_path / "wide.png", tmp_path / "square.png"
    for seed, (path, size) in enumerate(zip(paths, [(120, 80), (96, 96)], strict=True)):
        create_shapes_image(seed, size)[0].save(path)
    return paths


@pytest.fixture
def squares_path(tmp_path):
    """A 160x100 image with a red square centred at (0.25, 0.5), and a blue one at (0.75, 0.5)."""
    image = Image.new("RGB", (160, 100), (70, 70, 70))
    image.paste((220, 40, 40), (20, 30, 60, 70))
    image.paste((50, 80, 230), (100, 30, 140, 70))
    image.save(path := tmp_path / "squares.png")
    return path
