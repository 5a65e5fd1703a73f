"""A model on disk: a directory with `config.json` and `model.safetensors`. Loading runs no code from either."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack, cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from slotrae.config import ModelConfig, parse_record
from slotrae.errors import ModelError, SettingsError, summarize_error
from slotrae.runtime.digests import compute_tensor_digest
from slotrae.runtime.downloads import FileOptions, HubOptions, download_file
from slotrae.runtime.files import PathArgument, atomic_write, write_bytes
from slotrae.runtime.output_policy import check_output_path

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # 2 adds settings, whose defaults are what a model of format 1 does
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
STARTER_DIRECTORY = Path(__file__).parents[1] / "starter"

ModelSource = PathArgument | None
_SCALE_SUFFIX = ".int8_scale"
_DIGEST_KEY = "sha256"


def resolve_model_directory(source: ModelSource, **options: Unpack[HubOptions]) -> Path:
    """Return the directory of the starter model, of a local model, or of one downloaded from the hub."""
    check_options(options, HubOptions)
    if source is None:
        return STARTER_DIRECTORY
    if source == "starter":
        check_unambiguous("starter")
        return STARTER_DIRECTORY
    directory = Path(source)
    if directory.is_dir():
        return directory
    if not (isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)):
        raise ModelError(f"there is no model directory {source}; expected one that `slotrae train` wrote, or a hub id")
    revision = options.pop("revision", None) or "main"
    file_options = cast(FileOptions, options)
    try:
        snapshot = download_file(source, CONFIG_FILE, revision, **file_options).parent
        # The directory is named after its commit, so both files are of one version.
        return download_file(source, WEIGHTS_FILE, snapshot.name, **file_options).parent
    except ModelError as error:
        raise ModelError(f"there is no model directory {source}; as a hub id: {error}") from error


def check_options(options: Mapping[str, object], options_type: type) -> None:
    """Reject unknown keys of `options`: ignoring a misspelled `private` would publish a model."""
    if unknown := sorted(options.keys() - options_type.__annotations__):
        raise SettingsError(f"there is no option {unknown[0]}; expected {', '.join(options_type.__annotations__)}")


def check_unambiguous(name: str) -> None:
    if (Path(name) / CONFIG_FILE).exists():
        raise ModelError(f"{name} is both built in and a local model directory; write ./{name}, or rename it")


def read_versioned_json(path: Path, max_version: int) -> dict[str, Any]:
    """Read a JSON file of slotrae, rejecting a `format_version` above `max_version`."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path} ({error.strerror}); check the path and its permissions") from error
    return _parse_versioned_json(content, path, max_version)


def read_config(directory: Path) -> tuple[ModelConfig, dict[str, Any]]:
    """Return a model's configuration and provenance."""
    if not (directory / CONFIG_FILE).is_file():
        raise ModelError(f"{directory} holds no model ({CONFIG_FILE} is missing); if it is a run, resume it")
    record = read_versioned_json(directory / CONFIG_FILE, FORMAT_VERSION)
    embedded_record = _read_embedded_record(directory / WEIGHTS_FILE)
    if embedded_record and embedded_record.get("saved_with") != record.get("saved_with"):
        log.warning(
            "%s is left from another model, so the copy in %s is used; save again",
            directory / CONFIG_FILE,
            WEIGHTS_FILE,
        )
        record = embedded_record
    try:
        config = parse_record(ModelConfig, record.get("model"))
        return config, parse_record(dict[str, Any], record.get("provenance", {}))
    except SettingsError as error:
        raise ModelError(f"{directory / CONFIG_FILE} is corrupt ({error}); restore it from a copy") from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file of slotrae, and verify its digest. Files of version 0.1 have none."""
    try:
        with safe_open(path, "pt") as file:
            stored = {name: file.get_tensor(name) for name in file.offset_keys()}
            metadata = file.metadata() or {}
        header = json.loads(metadata[CONFIG_FILE]) if CONFIG_FILE in metadata else metadata
        expected_digest = dict(header).get(_DIGEST_KEY)
    except (SafetensorError, OSError, ValueError, TypeError) as error:
        raise ModelError(f"{path} is missing or corrupt ({summarize_error(error)}); restore it from a copy") from None
    if expected_digest is not None and _compute_content_digest(stored) != expected_digest:
        raise ModelError(f"{path} is corrupt (its tensors do not match their SHA-256); restore it from a copy")
    # Copied, because the file is mapped into memory and may be replaced.
    return {
        name: tensor.float().mul_(stored[name + _SCALE_SUFFIX]) if name + _SCALE_SUFFIX in stored else tensor.clone()
        for name, tensor in stored.items()
        if not name.endswith(_SCALE_SUFFIX)
    }


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    stored = _prepare_tensors(tensors, int8=False)
    write_bytes(path, save(stored, {_DIGEST_KEY: _compute_content_digest(stored)}))


def write_model(
    directory: Path, config: ModelConfig, provenance: dict[str, Any], weights: dict[str, Tensor], int8: bool
) -> None:
    """Two files cannot be replaced at once, so the weights go first and carry a copy of their own settings."""
    settings = asdict(config)
    settings_digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]  # unaffected by user edits
    record = {"format_version": FORMAT_VERSION, "saved_with": settings_digest, "model": settings}
    stored = _prepare_tensors(weights, int8)
    # One metadata key, because safetensors writes several in random order.
    metadata = {CONFIG_FILE: json.dumps(record | {_DIGEST_KEY: _compute_content_digest(stored)})}
    with atomic_write(directory / CONFIG_FILE) as temporary_path:
        temporary_path.write_text(json.dumps(record | {"provenance": provenance}, indent=2) + "\n")
        write_bytes(directory / WEIGHTS_FILE, save(stored, metadata))


def _compute_content_digest(tensors: dict[str, Tensor]) -> str:
    names = sorted(tensors)
    layout = [(name, str(tensors[name].dtype), list(tensors[name].shape)) for name in names]
    return compute_tensor_digest((tensors[name] for name in names), json.dumps(layout).encode())


def _parse_versioned_json(content: bytes | str, path: Path, max_version: int) -> dict[str, Any]:
    try:
        record = json.loads(content)
        if type(version := record["format_version"]) is not int or version < 1:
            raise ValueError(f"format_version is {version!r:.40}")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ModelError(
            f"{path} is corrupt or not slotrae's ({summarize_error(error)}); restore it from a copy"
        ) from None
    if version > max_version:
        raise ModelError(f"{path} has format {version}, newer than {max_version}; upgrade slotrae")
    return record


def _read_embedded_record(weights: Path) -> dict[str, Any] | None:
    """Return the copy of the settings in a weights file, if any. A corrupt file is left to `read_tensors`."""
    with suppress(SafetensorError, OSError), safe_open(weights, "pt") as file:
        if text := (file.metadata() or {}).get(CONFIG_FILE):
            return _parse_versioned_json(text, weights, FORMAT_VERSION)
    return None


def check_replaceable(directory: Path) -> None:
    """Other libraries' models, a backbone among them, use the same two file names."""
    config, weights = (check_output_path(directory / name) for name in (CONFIG_FILE, WEIGHTS_FILE))
    if config.exists():
        with suppress(ValueError, TypeError, RecursionError, OSError):
            if {"format_version", "model"} <= set(json.loads(config.read_bytes())):
                return
    elif not weights.exists() or _read_embedded_record(weights):
        return
    foreign_path = config if config.exists() else weights
    raise ModelError(f"{foreign_path} is not slotrae's, or is corrupt; delete it, or save to another directory")


def _prepare_tensors(tensors: dict[str, Tensor], int8: bool) -> dict[str, Tensor]:
    stored = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        if int8 and tensor.ndim > 1 and tensor.numel() > 2**14:
            scale = tensor.abs().amax(tuple(range(1, tensor.ndim)), keepdim=True).clamp(min=1e-12) / 127
            stored[name + _SCALE_SUFFIX], tensor = scale, (tensor / scale).round().to(torch.int8)
        stored[name] = tensor
    return stored
