import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from pycocotools import mask as mask_codec

from slotrae.data.annotations.polygons import contains_point, join_polygons, trace_polygons
from slotrae.segmentation.geometry import resize_labels

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools


def rasterize_polygons(polygons, width, height):
    return mask_codec.decode(mask_codec.merge(mask_codec.frPyObjects(polygons, height, width))) > 0


@pytest.mark.parametrize("density", [0.1, 0.5, 0.9, 1])
@pytest.mark.parametrize("size", [(23, 17), (69, 85), (101, 37)])
def test_exact_polygons_rasterize_to_the_resized_mask(density, size):
    mask = np.random.default_rng(0).random((17, 23)) < density
    polygons = trace_polygons(mask, (0, 0, *size))
    expected = resize_labels(torch.from_numpy(mask), size).numpy()
    assert min(map(len, polygons)) >= 8
    assert np.array_equal(rasterize_polygons(polygons, *size), expected)
    assert np.array_equal(rasterize_polygons([join_polygons(polygons).ravel().tolist()], *size), expected)


def test_simplified_ring_is_one_short_polygon_with_its_large_hole():
    image = Image.new("1", (120, 100))
    ImageDraw.Draw(image).ellipse((0, 0, 119, 99), outline=1, width=25)
    image.putpixel((10, 50), 0)
    (polygon,) = trace_polygons(np.array(image), (30, 10, 150, 110), tolerance=1)
    actual, expected = rasterize_polygons([polygon], 150, 110)[10:, 30:], np.array(image)
    assert actual[50, 10]
    assert len(polygon) < 160 and (actual & expected).sum() / (actual | expected).sum() > 0.96


def test_simplification_keeps_a_thin_mask():
    assert trace_polygons(np.ones((1, 9), bool), (0, 0, 9, 1), tolerance=1) == trace_polygons(
        np.ones((1, 9), bool), (0, 0, 9, 1)
    )


def test_contains_point_agrees_with_the_mask():
    mask = np.random.default_rng(1).random((9, 12)) < 0.7
    polygons = trace_polygons(mask, (0, 0, 12, 9))
    assert [[contains_point(polygons, x + 0.9, y) for x in range(12)] for y in range(9)] == mask.tolist()
