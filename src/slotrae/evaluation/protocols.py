"""The four published ways of scoring masks, as data."""

from dataclasses import dataclass, replace
from typing import Literal

from slotrae.errors import SettingsError


@dataclass(frozen=True)
class ResizeFilter:
    """How an image is resized."""

    mode: Literal["bilinear", "bicubic"]
    antialias: bool


@dataclass(frozen=True)
class ScoringProtocol:
    """The scoring options in which published implementations differ."""

    name: str
    mask_size: int
    image_filter: ResizeFilter
    label_filter: Literal["nearest-exact", "pillow", "opencv"]
    keep_crowds: bool
    class_overlaps: Literal["higher class wins", "ignored"]
    void_from: Literal["class map", "either map", "neither map"]  # where VOC's label 255 means "ignore"
    background_in_miou: bool


_OCLF = ScoringProtocol(
    name="oclf",
    mask_size=320,
    image_filter=ResizeFilter("bicubic", antialias=False),
    label_filter="nearest-exact",
    keep_crowds=False,
    class_overlaps="higher class wins",
    void_from="class map",
    background_in_miou=False,
)
_SPOT = ScoringProtocol(
    name="spot",
    mask_size=320,
    image_filter=ResizeFilter("bilinear", antialias=True),
    label_filter="pillow",
    keep_crowds=True,
    class_overlaps="ignored",
    void_from="neither map",
    background_in_miou=False,
)
_SLOTDIFFUSION = ScoringProtocol(
    name="slotdiffusion",
    mask_size=224,
    image_filter=ResizeFilter("bilinear", antialias=False),
    label_filter="opencv",
    keep_crowds=False,
    class_overlaps="ignored",
    void_from="either map",
    background_in_miou=True,
)
_CODA = replace(_SLOTDIFFUSION, name="coda", mask_size=512)

PROTOCOLS = {protocol.name: protocol for protocol in (_OCLF, _SPOT, _SLOTDIFFUSION, _CODA)}


def get_protocol(name: str, keep_crowds: bool = False) -> ScoringProtocol:
    """Return a protocol. If `keep_crowds` changes it, its name gets the suffix "+crowds"."""
    if name not in PROTOCOLS:
        raise SettingsError(f"protocol={name!r} is invalid; expected one of {', '.join(PROTOCOLS)}")
    protocol = PROTOCOLS[name]
    if keep_crowds and not protocol.keep_crowds:
        return replace(protocol, name=f"{name}+crowds", keep_crowds=True)
    return protocol
