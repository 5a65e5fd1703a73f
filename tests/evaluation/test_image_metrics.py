from contextlib import closing

import pytest
import torch
from skimage import data
from torchmetrics.functional.image.lpips import _LPIPS

from slotrae.evaluation import evaluate, image_metrics
from slotrae.evaluation.image_metrics import compute_psnr, compute_ssim
from slotrae.evaluation.inception import FeatureAccumulator
from slotrae.nn.perceptual import LPIPS


def distances(first, second):
    """On a stand-in network whose features are its input."""
    with closing(FeatureAccumulator(lambda features: features)) as log:
        for name, features in (("first", first), ("second", second)):
            for batch in features.split(7):
                log.add(name, batch)
        return log.compute_distances("first", "second")


def test_psnr_and_ssim_of_a_shifted_image():
    image = torch.from_numpy(data.astronaut()[:256, :256]).permute(2, 0, 1) / 255
    images, references = torch.stack([image.roll(2, dims=-1), image]), torch.stack([image, image])
    assert compute_psnr(images, references).tolist() == pytest.approx([20.441, 100], abs=1e-3)
    assert compute_ssim(images, references).tolist() == pytest.approx([0.6842, 1], abs=1e-4)


def test_lpips_equals_torchmetrics_on_the_same_weights_and_passes_gradients():
    torch.manual_seed(0)
    reference, ours = _LPIPS(pretrained=False, net="vgg", pnet_rand=True), LPIPS()
    for weight, theirs in zip(ours.trunk.parameters(), reference.net.parameters(), strict=True):
        weight.copy_(theirs.detach())
    for weight, linear in zip(ours.channel_weights, reference.lins, strict=True):
        weight.copy_(linear.model[1].weight.detach())
    first, second = torch.rand(2, 3, 32, 48, requires_grad=True), torch.rand(2, 3, 32, 48)
    distance = ours(first, second)
    torch.testing.assert_close(distance, reference(first, second, normalize=True).flatten(), rtol=1e-3, atol=0)
    distance.sum().backward()
    assert first.grad.isfinite().all()
    assert first.grad.any()
    assert all(weight.grad is None for weight in ours.parameters())


def test_frechet_distance_of_moved_and_scaled_features():
    features = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
    features -= features.mean(0)
    # Means 3 apart in each of 4 channels, and covariances S and 4S: tr(S + 4S - 2 * 2S) = tr(S).
    assert distances(features, 2 * features + 3)["fid"] == pytest.approx(4 * 9 + features.var(0).sum().item())


def test_kernel_distance_is_the_unbiased_estimate():
    # With the kernel (ab + 1)^3: 1 within the first set, 27 within the second, and (1 + 1 + 8 + 27) / 4 between them.
    first, second = torch.tensor([[0.0, 0], [1, 1]]), torch.tensor([[1.0, 1], [2, 2]])
    assert distances(first, second)["kid"] == pytest.approx(1 + 27 - 2 * 37 / 4)


def test_metrics_without_networks_are_skipped_with_a_warning(box_dataset, tmp_path):
    result = evaluate(box_dataset.root, reconstructions=box_dataset.save(tmp_path / "saved", ".png"), limit=2)
    assert [result[metric] for metric in ("lpips", "fid", "kid")] == [None] * 3
    assert 0 < result["ssim"] < 1
    assert [note.split(":")[0] for note in result["notes"]] == [
        "LPIPS was not measured",
        "FID and KID were not measured",
    ]


def test_set_distances_compare_each_version_with_the_images(box_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(image_metrics, "load_inception", lambda device: lambda images: images[:, :, 64, 64])
    copies = tmp_path / "copies"
    copies.mkdir()
    for image in box_dataset.root.glob("*.png"):
        (copies / image.name).write_bytes(image.read_bytes())
    result = evaluate(box_dataset.root, reconstructions=copies, image_metrics=["fid"])
    assert result["fid"] == pytest.approx(0, abs=1e-6)
    assert result["thumbnail_2x2"]["fid"] > 0.01
