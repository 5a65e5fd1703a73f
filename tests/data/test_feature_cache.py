import pytest
import torch

from slotrae.data.feature_cache import CachedArray


@pytest.mark.parametrize("kept_bytes", [0, 5, 32, 75, 80])
def test_an_interrupted_cache_computes_only_what_is_missing(tmp_path, kept_bytes):
    expected, requested = torch.arange(20.0).view(10, 2), []

    def compute(chunks):
        requested.extend(chunks)
        return (expected[chunk.start : chunk.stop] for chunk in chunks)

    (tmp_path / "rows").write_bytes(expected.numpy().tobytes()[:kept_bytes])
    rows = CachedArray(tmp_path / "rows", (10, 2), torch.float32)
    rows.fill(compute, 4, "rows")
    assert torch.equal(rows[range(10)], expected)
    assert sum(map(len, requested)) == (0 if kept_bytes == 80 else 10 - kept_bytes // 32 * 4)


def test_a_cache_larger_than_memory_is_read(tmp_path):
    """Full COCO at base size, as a sparse file."""
    rows, last = CachedArray(tmp_path / "rows", (118_287, 256, 768), torch.float16), torch.rand(256, 768).half()
    with rows.path.open("wb") as file:
        file.seek(rows.nbytes - last.nbytes)
        file.write(last.numpy().tobytes())
    assert torch.equal(rows[[118_286, 5]], torch.stack([last, torch.zeros_like(last)]))
    rows.path.unlink()
