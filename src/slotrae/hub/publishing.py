"""Saving a model with its card, and uploading it to the Hugging Face Hub."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, TypedDict

import huggingface_hub
from torch import Tensor

from slotrae.config import ModelConfig
from slotrae.data.photos import RUN_FILE
from slotrae.errors import ModelError, summarize_error
from slotrae.hub import storage
from slotrae.hub.model_card import CARD_FILE, build_card, is_generated, write_card
from slotrae.nn.backbone import is_local_backbone
from slotrae.runtime.files import PathArgument


class SavableModel(Protocol):
    """The members of a model that saving uses."""

    config: ModelConfig
    provenance: dict[str, Any]

    def get_weights(self) -> dict[str, Tensor]: ...


class PushOptions(TypedDict, total=False):
    """Upload options, with the names of `huggingface_hub`."""

    token: str | bool | None
    private: bool | None
    revision: str | None
    create_pr: bool | None
    commit_message: str | None
    commit_description: str | None


def save_model(model: SavableModel, directory: Path, int8: bool, name: str | None = None) -> None:
    """Write a model with its card. A run, which is saved at every checkpoint and is not for sharing, gets no card."""
    storage.check_replaceable(directory)
    weights = model.get_weights()
    storage.write_model(directory, model.config, model.provenance, weights, int8)
    if not (directory / RUN_FILE).exists():
        weight_count = sum(tensor.numel() for tensor in weights.values())
        write_card(directory, build_card(model.config, model.provenance, weight_count, name))


def push_model(model: SavableModel, repo_id: str, int8: bool, card: PathArgument | None, options: PushOptions) -> str:
    """Upload a model in one commit, and return the commit's URL."""
    storage.check_options(options, PushOptions)
    backbone, decoder = model.config.features.backbone, model.config.pixel_decoder.weights
    if is_local_backbone(backbone) or Path(decoder).is_file():
        local_path = backbone if is_local_backbone(backbone) else decoder
        raise ModelError(f"this model needs {local_path}, which is a local path; share the directories in another way")
    if card is not None and not Path(card).is_file():
        raise ModelError(f"card={card} does not exist; expected the path of a Markdown file")
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        if card is not None:
            shutil.copyfile(card, directory / CARD_FILE)
        save_model(model, directory, int8, repo_id)
        try:
            return _upload_directory(directory, repo_id, options)
        except Exception as error:  # the hub and its HTTP client share no base class
            raise ModelError(
                f"cannot push to {repo_id} ({summarize_error(error)}); "
                "check the name, the network, and that your token may write there (`hf auth login`)"
            ) from error


def _upload_directory(directory: Path, repo_id: str, options: PushOptions) -> str:
    api, revision = huggingface_hub.HfApi(token=options.get("token")), options.get("revision")
    repo_id = api.create_repo(repo_id, private=options.get("private"), exist_ok=True).repo_id
    if revision and not revision.startswith("refs/"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    if (
        is_generated(directory / CARD_FILE)
        and api.file_exists(repo_id, CARD_FILE, revision=revision)
        and not is_generated(Path(api.hf_hub_download(repo_id, CARD_FILE, revision=revision)))
    ):
        (directory / CARD_FILE).unlink()
    commit = api.upload_folder(
        repo_id=repo_id,
        folder_path=directory,
        revision=revision,
        create_pr=options.get("create_pr"),
        commit_message=options.get("commit_message") or "Upload a slotrae model",
        commit_description=options.get("commit_description"),
    )
    return commit.commit_url
