"""ICC profiles for the other ways in which a file can tag its colours: H.273 codes, and PNG's gAMA and cHRM."""

import io
from functools import cache

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import ImageCms

from slotrae.errors import ImageError

Cicp = tuple[int, int]
"""The colour primaries and transfer characteristics of ITU-T H.273: `nclx` in HEIC and AVIF, `cICP` in PNG."""

_SRGB_NAMES = ("sRGB", "sRGB IEC61966-2.1", "sRGB built-in")  # exact, since "Linear sRGB" does need converting
_D65 = (0.3127, 0.329)
_CHROMATICITIES = {  # x and y of white, red, green and blue, by H.273 code
    **dict.fromkeys((0, 1, 2), (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)),
    4: (0.31, 0.316, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*_D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    **dict.fromkeys((6, 7), (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07)),
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    12: (*_D65, 0.68, 0.32, 0.265, 0.69, 0.15, 0.06),
    22: (*_D65, 0.63, 0.34, 0.295, 0.605, 0.155, 0.077),
}
_SRGB_TRANSFERS = (0, 1, 2, 6, 7, 13, 14, 15)  # browsers show the camera curves of BT.601, 709 and 2020 as sRGB
_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}
_PQ, _HLG = 16, 18
_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
_TONE_MAP_KNEE = 0.75  # linear light above this is compressed into the remaining range


@cache
def get_builtin_profile(name: str) -> bytes:
    return imagecodecs.cms_profile(name)  # type: ignore[arg-type]


def get_profile_color_space(profile: bytes) -> str | None:
    """Return "gray", "rgb", "cmyk" or another ICC colour space; None if `profile` is corrupt."""
    try:
        return ImageCms.ImageCmsProfile(io.BytesIO(profile)).profile.xcolor_space.strip().lower()
    except OSError, ValueError:
        return None


def is_srgb(profile: bytes | None) -> bool:
    return profile is None or ImageCms.ImageCmsProfile(io.BytesIO(profile)).profile.profile_description in _SRGB_NAMES


@cache
def build_cicp_profile(cicp: Cicp, color_space: str) -> bytes | None:
    """Return the profile that `cicp` stands for, or None for sRGB. That of PQ or HLG includes tone mapping."""
    primaries, transfer = cicp
    if primaries not in _CHROMATICITIES or transfer not in (*_SRGB_TRANSFERS, *_GAMMAS, _PQ, _HLG):
        raise ImageError(
            f"H.273 colour primaries {primaries} with transfer characteristics {transfer} are not supported; "
            "convert the image to sRGB"
        )
    chromaticities = _CHROMATICITIES[primaries]
    if transfer in _SRGB_TRANSFERS:
        is_default = chromaticities == _CHROMATICITIES[1] or color_space == "gray"
        return None if is_default else _build_profile(color_space, chromaticities, transferfunction="srgb")
    if transfer in _GAMMAS:
        return _build_profile(color_space, chromaticities, gamma=_GAMMAS[transfer])
    return _build_profile(color_space, chromaticities, transferfunction=_compute_hdr_curve(transfer))


def build_png_profile(gamma: float | None, chromaticities: tuple[float, ...] | None, color_space: str) -> bytes | None:
    """Return the profile that a PNG's gAMA and cHRM chunks stand for, or None if they approximate sRGB."""
    chromaticities = chromaticities or _CHROMATICITIES[1]
    if gamma and abs(gamma * 2.2 - 1) > 0.05:
        return _build_profile(color_space, chromaticities, gamma=1 / gamma)
    if np.allclose(chromaticities, _CHROMATICITIES[1], atol=0.005):
        return None
    return _build_profile(color_space, chromaticities, transferfunction="srgb")


def _build_profile(color_space: str, chromaticities: tuple[float, ...], **curve: object) -> bytes:
    primaries = chromaticities[2:] if color_space == "rgb" else None
    return imagecodecs.cms_profile(color_space, whitepoint=chromaticities[:2], primaries=primaries, **curve)  # type: ignore[arg-type]


def _compute_hdr_curve(transfer: int) -> NDArray[np.uint16]:
    """Tabulate the EOTF of ITU-R BT.2100 per channel, followed by an invertible highlight roll-off."""
    signal = np.linspace(0, 1, 4096)
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    else:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = 1000 * np.where(signal <= 0.5, signal**2 / 3, highlights) ** 1.2
    linear, headroom = nits / _REFERENCE_WHITE_NITS, 1 - _TONE_MAP_KNEE
    excess = (linear - _TONE_MAP_KNEE).clip(0)
    return ((linear - excess + headroom * excess / (excess + headroom)) * 65535).round().astype(np.uint16)
