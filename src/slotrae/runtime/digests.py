"""Content digests of tensors."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor


def compute_tensor_digest(tensors: Iterable[Tensor], prefix: bytes = b"") -> str:
    """Return the SHA-256, in hex, of `prefix` and then each tensor's bytes."""
    digest = hashlib.sha256(prefix)
    for tensor in tensors:
        digest.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy(force=True).data)
    return digest.hexdigest()
