"""Opens files with Pillow's plugins, under slotrae's size limits and with no change to Pillow's global settings.

Pillow warns above 89 megapixels, raises above 179, and has no limit per call. Its checks inside the WebP, GIF, PCX
and YCbCr TIFF plugins still apply.
"""

import io
import struct
import zlib
from contextlib import suppress
from types import ModuleType
from typing import IO

import imagecodecs
from PIL import Image, ImageFile, JpegImagePlugin, PngImagePlugin, UnidentifiedImageError

from slotrae.errors import ImageError
from slotrae.runtime.extras import require_extra

_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_INFO_KEYS = {b"iCCP": "icc_profile", b"XML:com.adobe.xmp": "xmp"}  # by chunk type, or by text keyword
_WRONG_FORMAT_ERRORS = (SyntaxError, IndexError, TypeError, struct.error)  # as in `Image.open`


def open_pillow_file(file: IO[bytes]) -> ImageFile.ImageFile:
    """Like `Image.open`, and also for HEIC. The caller must check the size before it loads the image."""
    signature = read_prefix(file, 16)
    with suppress(*_WRONG_FORMAT_ERRORS):
        if signature.startswith(b"\xff\xd8"):
            return _open_jpeg(file)
        if signature.startswith(_PNG_SIGNATURE):
            return _open_png(file)
        # AVIF shares the container and its generic brands.
        if signature[4:8] == b"ftyp" and signature[8:12] in _HEIC_BRANDS and b"avi" not in read_prefix(file, 40):
            return import_heic_codec().HeifImageFile(file)
    for import_plugins in (Image.preinit, Image.init):
        import_plugins()
        for factory, accept in list(Image.OPEN.values()):
            with suppress(*_WRONG_FORMAT_ERRORS):
                accepted = accept is None or accept(signature)  # a string says why the format is unsupported
                if accepted and not isinstance(accepted, str):
                    file.seek(0)
                    return factory(file, "")
    if signature.startswith(b"\xff\xd8") and (bits := imagecodecs.jpeg_info(read_prefix(file))["bitspersample"]) != 8:
        raise ImageError(f"{bits}-bit JPEG is not supported; convert the image to PNG or TIFF")
    raise UnidentifiedImageError("unknown format or corrupt header")


def import_heic_codec() -> ModuleType:
    with require_extra("heic", "HEIC", ImageError):
        import pillow_heif
    return pillow_heif


def read_prefix(file: IO[bytes], byte_count: int = -1) -> bytes:
    """Return the first `byte_count` bytes, or all of them, and rewind `file`."""
    file.seek(0)
    content = file.read(byte_count)
    file.seek(0)
    return content


class _LargeJpegFile(JpegImagePlugin.JpegImageFile):
    """Parses a copy of the file that declares 1x1 pixels, since the parser applies Pillow's limit."""

    def __init__(self, file: IO[bytes], size: tuple[int, int], size_offset: int) -> None:
        copy = io.BytesIO(read_prefix(file))
        copy.seek(size_offset)
        copy.write(struct.pack(">HH", 1, 1))
        copy.seek(0)
        super().__init__(copy)
        self.fp, self._size = file, size


def _open_jpeg(file: IO[bytes]) -> ImageFile.ImageFile:
    offset = 2
    while file.seek(offset) and (segment := file.read(9)).startswith(b"\xff") and len(segment) == 9:
        marker, length, height, width = struct.unpack(">xBHxHH", segment)
        if marker in _JPEG_FRAME_MARKERS:
            if Image.MAX_IMAGE_PIXELS and width * height > Image.MAX_IMAGE_PIXELS:
                return _LargeJpegFile(file, (width, height), offset + 5)
            break
        offset += 1 if marker == 0xFF else 2 + length  # a marker may follow fill bytes
    file.seek(0)
    return JpegImagePlugin.JpegImageFile(file)


def _open_png(file: IO[bytes]) -> ImageFile.ImageFile:
    """Pillow rejects a compressed chunk above 1 MiB, such as Photoshop's XMP, so it gets a copy that hides them."""
    offset, copy, streams = len(_PNG_SIGNATURE), None, {}
    while file.seek(offset) and (header := file.read(8))[4:].isalpha():
        length, kind = struct.unpack(">I4s", header)
        if kind in (b"iCCP", b"zTXt", b"iTXt") and length < PngImagePlugin.MAX_TEXT_MEMORY:
            keyword, _, body = (data := file.read(length)).partition(b"\0")
            stream = body[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else body[1:]
            if len(_inflate(stream, PngImagePlugin.MAX_TEXT_CHUNK + 1)) > PngImagePlugin.MAX_TEXT_CHUNK:
                copy = copy or io.BytesIO(read_prefix(file))
                copy.seek(offset + 4)
                copy.write(b"sKIP" + data + struct.pack(">I", zlib.crc32(b"sKIP" + data)))
                if key := _PNG_INFO_KEYS.get(kind) or _PNG_INFO_KEYS.get(keyword):
                    streams[key] = stream
        offset += 12 + length
    (file := copy or file).seek(0)
    image = PngImagePlugin.PngImageFile(file)
    image.info.update({key: _inflate(stream, PngImagePlugin.MAX_TEXT_MEMORY) for key, stream in streams.items()})
    return image


def _inflate(stream: bytes, max_length: int) -> bytes:
    with suppress(zlib.error):  # uncompressed or corrupt, which Pillow handles
        return zlib.decompressobj().decompress(stream, max_length)
    return b""
