"""The metadata that an edited image keeps.

It is an allowlist, because GPS positions and thumbnails also occur in maker notes, XMP and Photoshop resources.
"""

import re
import struct
from contextlib import suppress
from typing import Annotated, Any
from xml.etree import ElementTree

from PIL import Image, IptcImagePlugin, JpegImagePlugin
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import IFDRational
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator

from slotrae.data.images.color_profiles import Cicp

EXIF_ERRORS = (SyntaxError, ValueError, TypeError, KeyError, OSError, struct.error)
"""What Pillow raises for corrupt EXIF data, which viewers ignore."""

_MAIN_TAGS = (Base.ImageDescription, Base.Make, Base.Model, Base.DateTime, Base.Artist, Base.Copyright)
_TAG_TYPES: dict[int, type] = {
    **dict.fromkeys((*_MAIN_TAGS, Base.DateTimeOriginal, Base.DateTimeDigitized, Base.LensMake, Base.LensModel), str),
    **dict.fromkeys((Base.OffsetTime, Base.OffsetTimeOriginal, Base.OffsetTimeDigitized, Base.SubsecTimeOriginal), str),
    **dict.fromkeys((Base.ExposureTime, Base.FNumber, Base.FocalLength), tuple),
    Base.ISOSpeedRatings: int,
}
_PNG_KEYWORDS = ("Title", "Author", "Description", "Copyright", "Creation Time", "Disclaimer")
_XMP_TAGS = {
    "{http://purl.org/dc/elements/1.1/}rights": Base.Copyright,
    "{http://purl.org/dc/elements/1.1/}creator": Base.Artist,
    "{http://ns.adobe.com/exif/1.0/}DateTimeOriginal": Base.DateTimeOriginal,
    "{http://ns.adobe.com/photoshop/1.0/}DateCreated": Base.DateTimeOriginal,
    "{http://ns.adobe.com/xap/1.0/}CreateDate": Base.DateTimeDigitized,
}
_IPTC_TAGS = {(2, 116): Base.Copyright, (2, 80): Base.Artist}
_DATE = re.compile(r"(\d{4})[-:](\d\d)[-:](\d\d)(?:[T ](\d\d:\d\d)(:\d\d)?)?")
_UNITS_PER_INCH = {2: 1.0, 3: 2.54}  # by ResolutionUnit

_UInt32 = Annotated[int, Field(ge=0, lt=2**32)]
_Dpi = Annotated[float, Field(ge=1, lt=2**16)]
_ExifValue = (
    Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[\x00-\xff]*$")]  # Pillow reads bytes as Latin-1
    | Annotated[int, Field(ge=0, lt=2**16)]
    | tuple[_UInt32, _UInt32]
)
_QuantizationTable = Annotated[list[Annotated[int, Field(ge=0, lt=2**16)]], Field(min_length=64, max_length=64)]
_EXIF_VALUE: TypeAdapter[Any] = TypeAdapter(_ExifValue)


class ImageMetadata(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    format: str | None = None
    """Pillow's name for the file format."""
    lossless: bool = True
    icc_profile: bytes | None = None
    cicp: Cicp | None = None
    """The H.273 codes from which `icc_profile` was built, if any."""
    dpi: tuple[_Dpi, _Dpi] | None = None
    exif: dict[int, _ExifValue] = {}
    png_text: dict[str, str] = {}
    jpeg_tables: Annotated[list[_QuantizationTable], Field(min_length=1, max_length=4)] | None = None
    jpeg_subsampling: Annotated[int, Field(ge=0, le=2)] | None = None

    @field_validator("exif")
    @classmethod
    def _filter_exif(cls, tags: dict[int, Any]) -> dict[int, Any]:
        return {tag: value for tag, value in tags.items() if type(value) is _TAG_TYPES.get(tag)}

    @field_validator("png_text")
    @classmethod
    def _filter_png_text(cls, text: dict[str, str]) -> dict[str, str]:
        return {keyword: value for keyword, value in text.items() if keyword in _PNG_KEYWORDS}

    def build_exif(self) -> bytes:
        """Return the tags and the resolution as an EXIF block, which is empty if there are none."""
        exif = Image.Exif()
        for tag, value in self.exif.items():
            directory = exif if tag in _MAIN_TAGS else exif.get_ifd(IFD.Exif)
            if isinstance(value, str) and tag in _MAIN_TAGS:
                directory[tag] = value.encode("latin-1")  # in a str, Pillow replaces all but ASCII with "?"
            else:
                directory[tag] = IFDRational(*value) if isinstance(value, tuple) else value
        if self.dpi:
            exif.update({Base.XResolution: self.dpi[0], Base.YResolution: self.dpi[1], Base.ResolutionUnit: 2})
        return exif.tobytes() if self.exif or self.dpi else b""


def extract_metadata(image: Image.Image, is_transposed: bool) -> ImageMetadata:
    """Read a loaded image's metadata, except its colour tags. `is_transposed`: its orientation swaps the axes."""
    info, exif = image.info, Image.Exif()
    with suppress(*EXIF_ERRORS):
        exif = image.getexif()
    fields: dict[str, Any] = {"format": image.format, "lossless": image.format not in ("HEIF", "AVIF")}
    fallback_tags = {Base.Copyright: info.get("Copyright"), Base.Artist: info.get("Author")}
    fallback_tags[Base.DateTimeOriginal] = info.get("Creation Time")
    tags = _encode_text_tags(fallback_tags)
    dpi = info.get("dpi")
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        tables, subsampling = list(image.quantization.values()), max(0, JpegImagePlugin.get_sampling(image))
        if is_transposed:
            tables = [[table[index % 8 * 8 + index // 8] for index in range(64)] for table in tables]
            subsampling = 0 if subsampling == 1 else subsampling  # Pillow cannot write the transpose of 4:2:2
        fields |= {"format": "JPEG", "lossless": False, "jpeg_subsampling": subsampling}
        fields["jpeg_tables"] = tables[:4] or None
        dpi = dpi if info.get("jfif_unit") else None  # otherwise Pillow reports a default of 72
        with suppress(*EXIF_ERRORS, IndexError):
            records = IptcImagePlugin.getiptcinfo(image) or {}
            tags |= {
                tag: text.decode("latin-1")
                for key, tag in _IPTC_TAGS.items()
                if type(text := records.get(key)) is bytes
            }
    png_text = {keyword: str(info[keyword]) for keyword in _PNG_KEYWORDS if keyword in info}
    return build_metadata(exif, info.get("xmp"), is_transposed, dpi, tags, png_text=png_text, **fields)


def build_metadata(
    exif: Image.Exif,
    xmp: bytes | str | None,
    is_transposed: bool,
    dpi: tuple[float, float] | None = None,
    fallback_tags: dict[int, str] | None = None,
    **fields: Any,
) -> ImageMetadata:
    """Merge `exif` over `xmp` over `fallback_tags`. Invalid values are dropped."""
    tags: dict[int, Any] = {**(fallback_tags or {}), **_parse_xmp(xmp)}
    with suppress(*EXIF_ERRORS):
        tags |= _select_tags(exif)
        tags |= _select_tags(exif.get_ifd(IFD.Exif))
    with suppress(*EXIF_ERRORS, ZeroDivisionError):
        scale = _UNITS_PER_INCH[exif.get(Base.ResolutionUnit, 2)]
        dpi = dpi or (float(exif[Base.XResolution]) * scale, float(exif[Base.YResolution]) * scale)
    if dpi and all(1 <= value < 2**16 for value in dpi):
        fields["dpi"] = tuple(map(float, dpi[::-1] if is_transposed else dpi))
    valid_tags = {}
    for tag, value in tags.items():
        with suppress(ValidationError):
            valid_tags[int(tag)] = _EXIF_VALUE.validate_python(value, strict=True)
    return ImageMetadata(exif=valid_tags, **fields)


def _select_tags(directory: Any) -> dict[int, Any]:
    tags: dict[int, Any] = {}
    for tag in _TAG_TYPES:
        value = directory.get(tag)
        if isinstance(value, IFDRational):
            tags[tag] = value.numerator, value.denominator
        elif isinstance(value, int) or (isinstance(value, str) and (value := value.strip("\0 "))):
            tags[tag] = value
    return tags


def _parse_xmp(xmp: bytes | str | None) -> dict[int, str]:
    if not isinstance(xmp, bytes | str):
        return {}
    values: dict[Base, str | None] = {}
    with suppress(ElementTree.ParseError, ValueError, LookupError):
        for element in ElementTree.fromstring(xmp.rstrip(b"\0") if isinstance(xmp, bytes) else xmp).iter():
            values |= {_XMP_TAGS[name]: value for name, value in element.items() if name in _XMP_TAGS}
            if element.tag in _XMP_TAGS:
                values[_XMP_TAGS[element.tag]] = "; ".join(filter(None, map(str.strip, element.itertext())))
    return _encode_text_tags(values)


def _encode_text_tags(values: dict[Base, str | None]) -> dict[int, str]:
    """Convert Unicode text and ISO 8601 dates to the form in which Pillow returns EXIF strings."""
    tags: dict[int, str] = {}
    for tag, text in values.items():
        if text and tag in _MAIN_TAGS:
            tags[tag] = text.encode().decode("latin-1")
        elif text and (date := _DATE.match(text)):
            tags[tag] = f"{date[1]}:{date[2]}:{date[3]} {date[4] or '00:00'}{date[5] or ':00'}"
    return tags
