"""FID and KID, on the one Inception network for which those names are defined."""

import io
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from slotrae.errors import ModelError, summarize_error
from slotrae.runtime.extras import require_extra
from slotrae.runtime.weight_files import read_state_dict

Network = Callable[[Tensor], Tensor]  # (B, 3, H, W) in 0..1 to (B, C)

_KID_SUBSETS, _KID_SUBSET_SIZE = 100, 1000


def load_inception(device: torch.device) -> Network:
    """TensorFlow's Inception-v3 of 2015-12-05 as torch-fidelity ports it, kept in torch's hub cache."""
    with require_extra("eval", "FID", ModelError):
        from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3
    state = read_state_dict(_download_weights(URL_INCEPTION_V3))
    # torch-fidelity unpickles whatever it is given, so it gets only tensors that were first loaded safely.
    checked = io.BytesIO()
    torch.save(state, checked)
    checked.seek(0)
    network = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], checked).to(device)
    return lambda images: network(images.mul(255).round().byte())[0]


def _download_weights(url: str) -> Path:
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # The file name ends in a prefix of its SHA-256.
            torch.hub.download_url_to_file(url, str(path), hash_prefix=path.stem.rpartition("-")[2])
        except (OSError, RuntimeError) as error:
            raise ModelError(f"cannot download {url} ({summarize_error(error)}); copy it to {path}") from error
    return path


class FeatureAccumulator:
    """One network's features of several image sets, kept on disk so that memory does not grow with the sets."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._files: dict[str, IO[bytes]] = {}
        self._width = 0

    def add(self, name: str, images: Tensor) -> None:
        features = self._network(images).float().cpu().numpy()
        self._width = features.shape[1]
        if name not in self._files:
            self._files[name] = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._files[name].write(features.tobytes())

    def compute_distances(self, first: str, second: str) -> dict[str, float]:
        """`fid` and `kid`. Needs two images in each set."""
        from torch_fidelity import metric_fid, metric_kid

        features = [self._read(first), self._read(second)]
        statistics = [metric_fid.fid_features_to_statistics(each.double()) for each in features]
        fid = metric_fid.fid_statistics_to_metric(*statistics, verbose=False)
        size = min(_KID_SUBSET_SIZE, len(features[0]))
        subsets = _KID_SUBSETS if size < len(features[0]) else 1  # every subset of a small set is the set itself
        kid = metric_kid.kid_features_to_metric(*features, kid_subsets=subsets, kid_subset_size=size, verbose=False)
        return {"fid": fid[metric_fid.KEY_METRIC_FID], "kid": kid[metric_kid.KEY_METRIC_KID_MEAN]}

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _read(self, name: str) -> Tensor:
        self._files[name].seek(0)
        return torch.tensor(np.frombuffer(self._files[name].read(), dtype=np.float32)).view(-1, self._width)
