"""`PretrainedNetwork`: the methods of `SlotRAE` that load, save and upload a model."""

from dataclasses import replace
from pathlib import Path
from typing import Self, Unpack

import torch

from slotrae.config import PixelDecoderConfig
from slotrae.errors import ModelError, SettingsError, summarize_error
from slotrae.hub import publishing, storage
from slotrae.hub.model_card import CARD_FILE
from slotrae.network import SlotNetwork
from slotrae.nn.custom import CUSTOM, BackboneProtocol, GrouperProtocol
from slotrae.runtime import devices
from slotrae.runtime.downloads import HubOptions, get_access_options
from slotrae.runtime.files import PathArgument


class PretrainedNetwork(SlotNetwork):
    """A `SlotNetwork` with the loading and saving methods of Hugging Face's libraries."""

    @classmethod
    def from_pretrained(
        cls,
        source: storage.ModelSource = None,
        device: devices.DeviceArgument = None,
        decoder: str | None = None,
        *,
        backbone: BackboneProtocol | None = None,
        grouper: GrouperProtocol | None = None,
        **options: Unpack[HubOptions],
    ) -> Self:
        """Load a trained model.

        Args:
            source: A model directory or a Hugging Face Hub id; by default the starter model.
            device: By default the best one available.
            decoder: The name of a published pixel decoder, to use instead of the model's own.
            backbone: The custom backbone that the model was trained with, with the same weights.
            grouper: An instance of the model's custom grouping module, into which its weights are loaded.
            **options: Download options, as `huggingface_hub` names them, such as `revision` and `token`.

        Returns:
            The model, in evaluation mode.

        Raises:
            ModelError: The files are missing or corrupt, or `backbone` or `grouper` does not match them.
        """
        directory = storage.resolve_model_directory(source, **options)
        config, provenance = storage.read_config(directory)
        for name, module, setting, value in (
            ("backbone", backbone, "features.backbone", config.features.backbone),
            ("grouper", grouper, "slots.start", config.slots.start),
        ):
            if module is not None and value != CUSTOM:
                raise ModelError(
                    f"{name}={type(module).__name__} is invalid for the model in {directory}, which was trained with "
                    f"{setting}={value!r}; expected None. To use this {name}, train a new model with it"
                )
        weights = storage.read_tensors(directory / storage.WEIGHTS_FILE)
        if decoder:
            config = replace(config, pixel_decoder=PixelDecoderConfig(published=decoder))
            weights = {name: tensor for name, tensor in weights.items() if not name.startswith("pixel_decoder.")}
        try:
            with torch.random.fork_rng(devices=[]), devices.skip_init():  # the caller's random state stays as it is
                model = cls(config, device, get_access_options(options), backbone=backbone, grouper=grouper)
        except RuntimeError as error:  # an allocation failed, for example
            raise ModelError(
                f"cannot build the model in {directory} ({summarize_error(error)}); check its sizes"
            ) from error
        model.load_weights(weights, directory)
        model.provenance = provenance
        return model.eval()

    def save_pretrained(
        self,
        folder: PathArgument,
        int8: bool = False,
        *,
        push_to_hub: bool = False,
        repo_id: str | None = None,
        **options: Unpack[publishing.PushOptions],
    ) -> str | None:
        """Write `config.json`, `model.safetensors` and a model card. The backbone's weights are never written.

        Args:
            folder: The output directory.
            int8: Quantise the large tensors, for about a quarter of the file size.
            push_to_hub: Also upload the model.
            repo_id: The repository to upload to; by default the name of `folder`.
            **options: As for `push_to_hub`.

        Returns:
            The URL of the commit, or None without an upload.

        Raises:
            ModelError: `folder` holds another library's model, or the upload failed.
        """
        if not push_to_hub and (repo_id or options):
            raise SettingsError(f"{min(options, default='repo_id')} is for an upload; add push_to_hub=True")
        publishing.save_model(self, directory := Path(folder), int8)
        if not push_to_hub:
            return None
        card = next(directory.glob(CARD_FILE), None)
        return publishing.push_model(self, repo_id or directory.resolve().name, int8, card, options)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        int8: bool = False,
        card: PathArgument | None = None,
        **options: Unpack[publishing.PushOptions],
    ) -> str:
        """Upload the model to the Hugging Face Hub in one commit.

        Args:
            repo_id: The repository, which is created if it does not exist.
            int8: As for `save_pretrained`.
            card: A Markdown file to upload instead of the generated model card.
            **options: Upload options, as `huggingface_hub` names them, such as `private` and `token`.

        Returns:
            The URL of the commit.

        Raises:
            ModelError: The model depends on local files, or the upload failed.
        """
        return publishing.push_model(self, repo_id, int8, card, options)
