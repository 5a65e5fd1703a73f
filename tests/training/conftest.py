import socket

import pytest
import torch
from support.training import run_short_training, write_blurred_images

from slotrae.nn.perceptual import LPIPS
from slotrae.training.monitor import TrainingMonitor


@pytest.fixture(scope="session")
def blurred_directory(tmp_path_factory):
    """Tests must not change this directory."""
    return write_blurred_images(tmp_path_factory.mktemp("blurs"), 10)


@pytest.fixture(scope="module")
def offline_training():
    """Runs that download nothing and write no previews, on one thread so that they can fork."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLOTRAE_PRECISION", "float32")
        patch.setenv("GLOO_SOCKET_IFNAME", next(name for _, name in socket.if_nameindex() if name.startswith("lo")))
        patch.setattr(TrainingMonitor, "write_previews", lambda *_: None)
        patch.setattr(LPIPS, "from_pretrained", LPIPS)
        yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def uninterrupted_model(offline_training, blurred_directory, tmp_path_factory):
    return run_short_training(blurred_directory, tmp_path_factory.mktemp("uninterrupted"))
