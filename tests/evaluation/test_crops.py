import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as TF

from slotrae.errors import ImageError
from slotrae.evaluation import PROTOCOLS
from slotrae.evaluation.crops import compute_slot_labels, crop_image, crop_labels

OCLF = PROTOCOLS["oclf"]
sides = st.integers(100, 700)
seeded = settings(derandomize=True, deadline=None, max_examples=15)


def create_random_labels(height, width):
    return np.random.default_rng(0).integers(0, 255, (height, width), dtype=np.uint8)


@seeded
@given(sides, sides)
def test_labels_are_cropped_as_torchvision_and_pillow_do(height, width):
    labels = create_random_labels(height, width)
    exact = TF.resize(torch.from_numpy(labels)[None].float(), 320, InterpolationMode.NEAREST_EXACT)
    pillow = TF.resize(Image.fromarray(labels), 320, InterpolationMode.NEAREST)
    assert np.array_equal(crop_labels(labels, OCLF), TF.center_crop(exact, 320)[0])
    assert np.array_equal(crop_labels(np.asfortranarray(labels), PROTOCOLS["spot"]), TF.center_crop(pillow, 320))


def test_opencv_takes_the_first_pixel_of_each_cell():
    labels = create_random_labels(448, 896)
    assert np.array_equal(crop_labels(labels, PROTOCOLS["slotdiffusion"]), labels[::2, 224:672:2])


@seeded
@given(sides, sides)
def test_image_is_cropped_as_torchvision_does(height, width):
    image = Image.fromarray(create_random_labels(height, width)).convert("RGB")
    resized = TF.resize(TF.to_tensor(image), 224, InterpolationMode.BICUBIC, antialias=False)
    torch.testing.assert_close(crop_image(image, 224, OCLF.image_filter), TF.center_crop(resized.clamp(0, 1), 224))


def test_soft_maps_are_resized_before_the_argmax():
    first = torch.tensor([[1.0, 1 / 3], [1.0, 1 / 3]])
    # The maps cross three quarters of the way between the patches' centres, which are at 80 and 240.
    assert compute_slot_labels(torch.stack([first, 1 - first]), OCLF)[0].tolist() == [0] * 200 + [1] * 120


def test_extreme_aspect_ratio_is_rejected():
    with pytest.raises(ImageError, match="too narrow"):
        crop_image(Image.new("RGB", (60000, 1)), 224, OCLF.image_filter)
