"""A scene on disk: one safetensors file, with its images as PNG and the rest of it as JSON in the header."""

import io
import json
import struct
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from slotrae.config import MAX_SLOTS
from slotrae.data.images.color_profiles import get_profile_color_space
from slotrae.data.images.decoder import MAX_PIXELS, MAX_SIDE
from slotrae.data.images.metadata import ImageMetadata
from slotrae.data.images.raster import CHANNEL_COUNTS, ColorSpace, Raster, SourceImage
from slotrae.data.types import Size
from slotrae.errors import DataError, summarize_error
from slotrae.nn.glimpse import POSE_SIZE
from slotrae.runtime.files import atomic_write
from slotrae.scene.layers import Layer
from slotrae.scene.matting import feather_outline
from slotrae.scene.regions import NO_SLOT, Region
from slotrae.segmentation.geometry import get_size

FORMAT_VERSION = 2
SCENE_SUFFIX = ".scene"
MAX_SLOT_NUMBER = 2**15 - 1  # layouts are 16-bit
_HEADER_KEY = "slotrae_scene"
_MAX_TOKENS = 128 * 128
_MAX_TOTAL_PIXELS = 2 * MAX_PIXELS  # a small PNG can decompress to a huge image
_BIT_DEPTHS = {
    torch.uint8: (8,),
    torch.uint16: range(9, 17),
    torch.float16: (16,),
    torch.float32: (24, 32),
    torch.float64: (64,),
}


class _Placement(BaseModel):
    corner: tuple[FiniteFloat, FiniteFloat]
    zoom: FiniteFloat
    own_pixels: bool


class _RegionHeader(BaseModel):
    number: int
    corner: tuple[NonNegativeInt, NonNegativeInt]
    size: tuple[PositiveInt, PositiveInt]
    is_vacated: bool


class _SampleFormat(BaseModel):
    color_space: ColorSpace
    bit_depth: Annotated[int, Field(ge=8, le=64)]


class _Header(BaseModel):
    format_version: Annotated[int, Field(ge=1)]
    origin: str
    posed: bool
    edited: bool
    found: Annotated[int, Field(ge=1, le=MAX_SLOT_NUMBER)]
    added: Annotated[int, Field(ge=0, le=MAX_SLOT_NUMBER)]
    numbers: Annotated[tuple[int, ...], Field(min_length=1, max_length=MAX_SLOTS)]
    pieces: Annotated[list[_Placement], Field(max_length=MAX_SLOTS)]
    metadata: ImageMetadata = ImageMetadata()
    samples: _SampleFormat | None = None
    regions: Annotated[list[_RegionHeader], Field(max_length=MAX_SLOT_NUMBER)] = []
    groups: tuple[tuple[int, ...], ...] | None = None
    seed: int = 0


class SceneFields(NamedTuple):
    """The attributes of a `Scene` that a file stores."""

    photo: Image.Image
    source: SourceImage
    features: Tensor
    zoomed_features: Tensor | None
    slots: Tensor
    masks: Tensor
    encoded_layout: Tensor
    numbers: tuple[int, ...]
    layers: tuple[Layer, ...]
    regions: tuple[Region, ...]
    groups: tuple[tuple[int, ...], ...]
    seed: int
    encoded_slot_count: int
    added_slot_count: int
    model_id: str
    has_pose: bool
    edited: bool


def write_scene(path: Path, scene: SceneFields) -> None:
    images = [scene.photo, *(layer.pixels for layer in scene.layers)]
    if sum(image.width * image.height for image in images) > _MAX_TOTAL_PIXELS:
        raise DataError(f"a scene file holds at most {_MAX_TOTAL_PIXELS:,} pixels; use smaller images")
    raster = scene.source.raster
    header = _Header(
        format_version=FORMAT_VERSION,
        origin=scene.model_id,
        posed=scene.has_pose,
        edited=scene.edited,
        found=scene.encoded_slot_count,
        added=scene.added_slot_count,
        numbers=scene.numbers,
        pieces=[_Placement.model_validate(layer, from_attributes=True) for layer in scene.layers],
        metadata=scene.source.metadata,
        samples=_SampleFormat.model_validate(raster, from_attributes=True) if raster else None,
        regions=[
            _RegionHeader(number=each.number, corner=each.corner, size=get_size(each.mask), is_vacated=each.is_vacated)
            for each in scene.regions
        ],
        groups=scene.groups,
        seed=scene.seed,
    )
    tensors = {name: getattr(scene, name).float() for name in ("features", "slots", "masks")}
    tensors |= {"photo": _encode_png(scene.photo), "layout": scene.encoded_layout.short()}
    if scene.zoomed_features is not None:
        tensors["zoomed_features"] = scene.zoomed_features
    for index, layer in enumerate(scene.layers):
        tensors[f"pieces.{index}.pixels"] = _encode_png(layer.pixels)
        tensors[f"pieces.{index}.outline"] = layer.outline.short().clone()  # layers may share memory
    for index, region in enumerate(scene.regions):
        tensors[f"regions.{index}.mask"] = torch.from_numpy(np.packbits(region.mask.numpy()))
    if raster:
        tensors["samples"] = torch.from_numpy(np.require(raster.samples, requirements=["C", "W"]))
    with atomic_write(path) as temporary_path:
        temporary_path.touch()
        mode = temporary_path.stat().st_mode  # `save_file` ignores the umask
        try:  # to the file, since serializing in memory would hold two more copies
            save_file(
                {name: each.contiguous() for name, each in tensors.items()},
                temporary_path,
                {_HEADER_KEY: header.model_dump_json()},
            )
        except SafetensorError as error:
            raise OSError(summarize_error(error)) from error
        temporary_path.chmod(mode)


def read_scene_fields(path: Path) -> dict[str, Any]:
    """Return the keyword arguments of `Scene`, validated."""
    if not path.is_file():
        raise DataError(f"there is no scene file {path}; check the path")
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {})[_HEADER_KEY]
            if (version := json.loads(text)["format_version"]) > FORMAT_VERSION:
                raise DataError(f"{path} has scene format {version}, newer than {FORMAT_VERSION}; upgrade slotrae")
            return _parse_fields(_Header.model_validate_json(text, strict=True), file)
    except ValidationError as error:
        reason = f"bad {'.'.join(map(str, error.errors()[0]['loc']))}"
    except (
        SafetensorError,
        OSError,
        SyntaxError,
        ValueError,
        LookupError,
        TypeError,
        RuntimeError,
        struct.error,
    ) as error:
        reason = summarize_error(error)
    raise DataError(f"{path} is damaged or not a scene ({reason}); save the scene again, or restore it from a copy")


def _parse_fields(header: _Header, file: Any) -> dict[str, Any]:
    def read_tensor(name: str, dtype: torch.dtype, ndim: int) -> Tensor:
        stored = file.get_tensor(name)
        _require(stored.dtype == dtype and stored.ndim == ndim and stored.numel() and stored.isfinite().all(), name)
        return stored.clone()  # the file is mapped into memory, and may be replaced

    names = ["photo", *(f"pieces.{index}.pixels" for index in range(len(header.pieces)))]
    image, *crops = _decode_pngs([read_tensor(name, torch.uint8, 1) for name in names])
    features, slots = read_tensor("features", torch.float32, 3), read_tensor("slots", torch.float32, 2)
    masks, layout = read_tensor("masks", torch.float32, 3), read_tensor("layout", torch.int16, 2)
    layers = tuple(
        Layer(crop.convert("RGBA"), read_tensor(f"pieces.{index}.outline", torch.int16, 2), **dict(placement))
        for index, (crop, placement) in enumerate(zip(crops, header.pieces, strict=True))
    )
    regions = tuple(
        _build_region(read_tensor(f"regions.{index}.mask", torch.uint8, 1), each, image.size)
        for index, each in enumerate(header.regions)
    )
    numbers, placed = header.numbers, {number for layer in layers for number in layer.numbers}
    groups = tuple(layer.numbers for layer in layers) if header.groups is None else header.groups
    grouped, selected = [number for group in groups for number in group], [region.number for region in regions]
    _require(list(numbers) == sorted(set(numbers)) and numbers[0] > NO_SLOT, "numbers")
    _require(numbers[-1] < header.found + header.added <= MAX_SLOT_NUMBER, "numbers")
    _require(all(groups) and len(set(grouped) & set(numbers)) == len(grouped) and placed <= set(grouped), "groups")
    _require(len(set(selected) & set(range(header.found, header.found + header.added))) == len(selected), "regions")
    _require(all(region.is_vacated or region.number in numbers for region in regions), "regions")
    _require(len(slots) == len(masks) == len(numbers) and (slots.shape[1] > POSE_SIZE or not header.posed), "slots")
    _require(features.shape[0] * features.shape[1] <= _MAX_TOKENS, "features")
    _require(layout.shape[0] <= image.height and layout.shape[1] <= image.width, "layout")
    _require(layout.min() > NO_SLOT and layout.max() < header.found, "layout")
    _require(all(layer.numbers for layer in layers), "pieces")
    _require(image.mode == "RGB", "photo")
    for layer in layers:
        rows, columns = layer.outline.shape
        _require(rows <= layer.pixels.height and columns <= layer.pixels.width, "pieces")
        if header.format_version == 1:  # its crops are opaque, and include the background
            feather_outline(layer.pixels, layer.outline != NO_SLOT)
    color_space, profile = header.samples.color_space if header.samples else "rgb", header.metadata.icc_profile
    _require(profile is None or get_profile_color_space(profile) == color_space, "metadata.icc_profile")
    raster = None
    if header.samples:
        raster = _build_raster(file.get_tensor("samples"), header.samples, image.size, profile)
    tensors = {"features": features, "slots": slots, "masks": masks, "cached_layout": layout}
    if "zoomed_features" in file.keys():  # noqa: SIM118 (not a dict)
        tensors["zoomed_features"] = zoomed = read_tensor("zoomed_features", torch.float16, 3)
        _require(zoomed[..., 0].numel() <= _MAX_TOKENS * 16 and zoomed.shape[2] == features.shape[2], "zoomed_features")
    images = {"photo": image, "layers": layers, "source": SourceImage(header.metadata, raster)}
    attributes = {
        "numbers": numbers,
        "regions": regions,
        "groups": groups,
        "seed": header.seed,
        "encoded_slot_count": header.found,
        "added_slot_count": header.added,
        "model_id": header.origin,
        "has_pose": header.posed,
        "edited": header.edited,
    }
    return attributes | tensors | images


def _build_region(bits: Tensor, header: _RegionHeader, image_size: Size) -> Region:
    (left, top), (width, height) = header.corner, header.size
    _require(left + width <= image_size[0] and top + height <= image_size[1], "regions")
    _require(len(bits) == -(-width * height // 8) and bits.any(), "regions")
    mask = np.unpackbits(bits.numpy(), count=width * height).view(bool).reshape(height, width)
    return Region(header.number, torch.from_numpy(mask), header.corner, header.is_vacated)


def _build_raster(stored: Tensor, sample_format: _SampleFormat, size: Size, profile: bytes | None) -> Raster:
    color_space, bit_depth = sample_format.color_space, sample_format.bit_depth
    channel_count = CHANNEL_COUNTS[color_space]
    _require(stored.shape in ((*size[::-1], channel_count), (*size[::-1], channel_count + 1)), "samples")
    _require(bit_depth in _BIT_DEPTHS.get(stored.dtype, ()), "samples.bit_depth")
    samples = stored.numpy().copy()  # the file is mapped into memory, and may be replaced
    if stored.is_floating_point():
        _require(color_space != "lab" and samples.min() > -0.01 and samples.max() < 1.01, "samples")
    return Raster(samples, color_space, bit_depth, profile)


def _require(condition: object, part: str) -> None:
    if not condition:
        raise ValueError(f"bad {part}")


def _encode_png(image: Image.Image) -> Tensor:
    encoded = io.BytesIO()
    image.save(encoded, "PNG", compress_level=1)
    return torch.frombuffer(encoded.getbuffer(), dtype=torch.uint8)


def _decode_pngs(files: list[Tensor]) -> list[Image.Image]:
    """Every size is checked before any image is decompressed."""
    images = [PngImagePlugin.PngImageFile(io.BytesIO(file.numpy().tobytes())) for file in files]
    areas = [image.width * image.height for image in images]
    if max(areas) > MAX_PIXELS or max(max(image.size) for image in images) > MAX_SIDE or sum(areas) > _MAX_TOTAL_PIXELS:
        raise ValueError(f"it claims {sum(areas):,} pixels")
    _require(all(image.mode in ("RGB", "RGBA") for image in images), "PNG mode")
    decoded = [image.copy() for image in images]
    for image in decoded:
        image.info = {}
    return decoded
