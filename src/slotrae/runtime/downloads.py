"""Downloading pretrained files from the Hugging Face Hub."""

import re
from pathlib import Path
from typing import TypedDict, Unpack, cast

import huggingface_hub
from huggingface_hub import constants

from slotrae.errors import ModelError, summarize_error


class AccessOptions(TypedDict, total=False):
    """The options of `huggingface_hub` that apply to every repository that a model needs."""

    token: str | bool | None
    cache_dir: str | Path | None
    local_files_only: bool


class FileOptions(AccessOptions, total=False):
    force_download: bool


class HubOptions(FileOptions, total=False):
    """`revision` and `force_download` apply only to the model's own repository."""

    revision: str | None


def get_access_options(options: HubOptions) -> AccessOptions:
    return cast(
        AccessOptions, {name: value for name, value in options.items() if name in AccessOptions.__annotations__}
    )


def download_file(repo_id: str, filename: str, revision: str | None = None, **options: Unpack[FileOptions]) -> Path:
    """The path of a file in the hub's cache.

    A cached file needs no request if `revision` is a commit hash or None; None otherwise means `main`.
    """
    is_offline, is_branch = options.get("local_files_only"), revision and not re.fullmatch(r"[0-9a-f]{40}", revision)
    cache_dir = Path(options.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()
    try:
        # `hf_hub_download` may send a request for its telemetry even if the file is cached or local_files_only is set.
        if is_offline or not (is_branch or options.get("force_download")):
            cached = huggingface_hub.try_to_load_from_cache(repo_id, filename, cache_dir, revision)
            if isinstance(cached, str):
                return Path(cached)
        if not is_offline:
            path = huggingface_hub.hf_hub_download(
                repo_id, filename, revision=revision, library_name="slotrae", **options
            )
            return Path(path)
    except Exception as error:  # the hub and its HTTP client share no base class
        raise ModelError(
            f"cannot download {filename} of {repo_id} ({summarize_error(error)}); "
            "check the name, the revision, the network and your access (`hf auth login`)"
        ) from error
    raise ModelError(f"cannot download {filename} of {repo_id}: it is not cached, and local_files_only is set")
