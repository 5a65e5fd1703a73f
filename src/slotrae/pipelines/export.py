"""`export`: the image-to-masks path as one ONNX file."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from slotrae.config import check_range
from slotrae.data.types import Size
from slotrae.errors import ModelError, SettingsError
from slotrae.model import SlotRAE
from slotrae.pipelines.model_loading import ModelArgument, load_model
from slotrae.runtime.extras import require_extra
from slotrae.runtime.files import PathArgument, atomic_write
from slotrae.runtime.noise import create_noise_source
from slotrae.runtime.output_policy import check_output_path
from slotrae.version import __version__

log = logging.getLogger(__name__)

MAX_SIDE = 4096


def export(
    out: PathArgument,
    model: ModelArgument = None,
    size: Size = (640, 480),
    slots: int | None = None,
    seed: int = 0,
    *,
    fast: bool = False,
) -> Path:
    """Write what `SlotRAE.encode` computes for one image as an ONNX file, in float32, with the backbone's weights.

    The file's input is `pixels` (1, 3, H, W) in 0..1. Its outputs are `masks` (1, K, h, w), `slots` (1, K, D) and
    `valid` (1, K), which is False for padding where the slot count depends on the image.

    Args:
        out: The output path, ending in `.onnx`.
        model: A `SlotRAE`, a model directory or a Hugging Face Hub id; by default the starter model.
        size: The (width, height) of the input, each at most 4096.
        slots: The slot count; by default the model's choice.
        seed: Seeds the starting slots where `slots.start="gaussian"`.
        fast: Skip the second backbone pass at `slots.zoom` times the resolution.

    Returns:
        The path written.

    Raises:
        ModelError: The `onnx` extra is not installed, or the model cannot be loaded.
        SettingsError: `out`, `size` or `slots` is invalid.
    """
    out = Path(out)
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise SettingsError(f"out={out} is not the path of an ONNX file; end it in .onnx")
    check_output_path(out)
    width, height = check_range("width", size[0], MAX_SIDE), check_range("height", size[1], MAX_SIDE)
    with require_extra("onnx", "ONNX export", ModelError):
        from onnxscript.ir.passes.common import ClearMetadataAndDocStringPass

    loaded = load_model(model)
    module = _ImageToMasks(loaded, (width, height), slots, seed, fast).eval()
    with atomic_write(out) as temporary_path, torch.no_grad(), _suppress_messages():
        pixels = torch.zeros(1, 3, height, width)
        program = torch.onnx.export(
            module, (pixels,), input_names=["pixels"], output_names=["masks", "slots", "valid"], verbose=False
        )
        assert program is not None
        ClearMetadataAndDocStringPass()(program.model)  # stack traces, with this machine's paths
        backbone = loaded.config.features.backbone
        program.model.metadata_props.update(slotrae_version=__version__, backbone=Path(backbone).name)
        program.save(temporary_path, external_data=False)
    if list(loaded.features.backbone.parameters()):
        log.info("%s holds the weights of the backbone %s, whose licence applies if you share it", out, backbone)
    return out


class _ImageToMasks(nn.Module):
    def __init__(self, model: SlotRAE, size: Size, slots: int | None, seed: int, fast: bool) -> None:
        super().__init__()
        example = model.encode(Image.new("RGB", size), slots, seed, fast)  # checks the arguments, and gives the grids
        self.slots = slots
        # The backbone is loaded again, because the model's own may have been rounded to bfloat16.
        replacements = {id(model.features.backbone): model.features.load_backbone()}
        self.model = copy.deepcopy(model, replacements | {id(model.generator): nn.Identity()}).to("cpu", torch.float32)
        self.start = None
        if model.config.slots.start == "gaussian":  # a seeded generator cannot be exported, so its draw is a constant
            noise = create_noise_source(seed, (1, len(example), model.config.slots.width), self.model.device)()
            self.start = self.model.grouper.compute_start(noise).detach()
        patch_size = model.features.backbone.patch_size
        grids = dict.fromkeys([example.grid, (example.masks.shape[1], example.masks.shape[2])])
        self.resizers = nn.ModuleList(
            _Resizer(size, (columns * patch_size, rows * patch_size)) for rows, columns in grids
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens, *zoomed = (self.model.extract_tokens(resize(pixels)) for resize in self.resizers)
        slots, masks, valid = self.model.group_tokens(tokens, self.slots, 0, *zoomed, start=self.start)
        return masks, slots, valid


class _Resizer(nn.Module):
    """Pillow's bicubic filter as two matrix products, since runtimes disagree about ONNX's own antialiasing."""

    horizontal: Tensor
    vertical: Tensor

    def __init__(self, input_size: Size, output_size: Size) -> None:
        super().__init__()
        for name, input_side, output_side in zip(("horizontal", "vertical"), input_size, output_size, strict=True):
            weights = F.interpolate(
                torch.eye(input_side)[None, None], (input_side, output_side), mode="bicubic", antialias=True
            )
            self.register_buffer(name, weights[0, 0])

    def forward(self, pixels: Tensor) -> Tensor:
        return (self.vertical.T @ (pixels @ self.horizontal).clamp(0, 1)).clamp(0, 1)


@contextmanager
def _suppress_messages() -> Iterator[None]:
    """The exporter's messages concern PyTorch's internals, on which a user cannot act."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
