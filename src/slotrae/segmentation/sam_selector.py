"""The `sam2` selector: SAM 2.1, which was trained on labeled masks."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from slotrae.data.images.reader import to_tensor
from slotrae.errors import ModelError, summarize_error
from slotrae.nn.features import IMAGENET_MEAN, IMAGENET_STD
from slotrae.runtime import devices
from slotrae.runtime.downloads import AccessOptions, download_file
from slotrae.runtime.extras import require_extra
from slotrae.segmentation.prompts import Prompt
from slotrae.segmentation.selector import Selector

SAM_ID = "facebook/sam2.1-hiera-tiny"
_INPUT_SIDE = 1024


class SamSelector(Selector):
    """The first prompt encodes the image, also with `fast=True`. Later prompts run only the mask decoder."""

    def __init__(self, image: Image.Image, device: torch.device, access: AccessOptions | None = None) -> None:
        super().__init__(image)
        self._device = device
        self._network = load_sam(device, **(access or {}))

    @cached_property
    def _embeddings(self) -> list[Tensor]:
        mean, std = (torch.tensor(values)[:, None, None] for values in (IMAGENET_MEAN, IMAGENET_STD))
        # Bilinear, as in SAM's own processor: with another filter, its three masks can rank differently.
        pixels = (to_tensor(self.image.resize((_INPUT_SIDE,) * 2, Image.Resampling.BILINEAR)) / 255 - mean) / std
        with devices.autocast(self._device):
            embeddings = self._network.get_image_embeddings(pixels[None].to(self._device))
        return [level.float() for level in embeddings]

    def propose_masks(self, prompt: Prompt, fast: bool) -> Iterator[Tensor]:
        scale, inputs = _INPUT_SIDE / torch.tensor(self.image.size), {}
        if clicks := prompt.points + prompt.negative_points:
            inputs["input_points"] = (torch.tensor(clicks) * scale)[None, None]  # (1, 1, P, 2)
            inputs["input_labels"] = (torch.arange(len(clicks)) < len(prompt.points)).long()[None, None]
        if prompt.box:
            inputs["input_boxes"] = (torch.tensor(prompt.box) * scale.repeat(2))[None, None]  # (1, 1, 4)
        inputs = {name: tensor.to(self._device) for name, tensor in inputs.items()}
        # SAM's single-mask output is trained for unambiguous prompts, and its three other outputs for one click.
        for is_ambiguous in (False, True) if prompt.box or len(clicks) > 1 else (True,):
            output = self._network(image_embeddings=self._embeddings, multimask_output=is_ambiguous, **inputs)
            for logits in output.pred_masks[0, 0, output.iou_scores[0, 0].argsort(descending=True)]:  # (256, 256)
                yield F.interpolate(logits[None, None].cpu(), self.image.size[::-1], mode="bilinear")[0, 0] > 0


@lru_cache(maxsize=1)
def load_sam(device: torch.device, **access: Any) -> Any:
    """Return the network on `device`. `access` holds the fields of `AccessOptions`."""
    with require_extra("sam", "selector='sam2'", ModelError):
        from transformers import Sam2Config, Sam2Model
    config_path, _ = (download_file(SAM_ID, name, **access) for name in ("config.json", "model.safetensors"))
    try:
        # The checkpoint is the video model's, whose configuration is a superset of the image model's.
        config = Sam2Config.from_json_file(config_path)
        network: Any = Sam2Model.from_pretrained(config_path.parent, config=config, use_safetensors=True)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot load {SAM_ID} from {config_path.parent} ({summarize_error(error)})") from error
    return network.eval().to(device)
