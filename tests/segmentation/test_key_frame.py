import pytest
import torch
import torch.nn.functional as F

from slotrae.segmentation.key_frame import KeyFrame

PATCH_SIZE = 8
COARSE_TOKENS = torch.full((1, 12, 16, 3), -1.0)


@pytest.fixture
def pixels():
    noise = torch.rand(1, 3, 24, 32, generator=torch.Generator().manual_seed(0))
    return F.interpolate(noise, scale_factor=PATCH_SIZE, mode="bilinear")


def compute_tokens(pixels):
    return F.avg_pool2d(pixels, PATCH_SIZE).movedim(1, 3)


def test_tokens_follow_a_pan_beyond_the_search_radius(pixels):
    key_frame = KeyFrame(pixels, compute_tokens(pixels))
    for shift in (2, 4):
        frame = pixels.roll((-shift // 2 * PATCH_SIZE, shift * PATCH_SIZE), (2, 3))
        predicted = key_frame.predict_tokens(frame, COARSE_TOKENS)
    torch.testing.assert_close(predicted[:, :-4, 6:], compute_tokens(frame)[:, :-4, 6:], atol=1e-4, rtol=0)
    assert key_frame.age == 2 and (predicted[:, :, :3] == -1).float().mean() > 0.9  # these entered the frame


def test_a_new_object_gets_the_coarse_tokens(pixels):
    key_frame, frame = KeyFrame(pixels, compute_tokens(pixels)), pixels.clone()
    frame[..., 40:80, 40:80] = 1
    is_coarse = (key_frame.predict_tokens(frame, COARSE_TOKENS) == -1).all(-1)[0]
    assert is_coarse[5:10, 5:10].all() and not is_coarse[14:].any()


def test_another_image_or_size_has_no_prediction(pixels):
    for frame in (pixels.flip(1, 2) ** 3, pixels[..., :-PATCH_SIZE]):
        assert KeyFrame(pixels, compute_tokens(pixels)).predict_tokens(frame, COARSE_TOKENS) is None
