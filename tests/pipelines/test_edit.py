"""What an edited file keeps of its source, by way of `edit`, a scene file and the studio's download."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, JpegImagePlugin, PngImagePlugin
from PIL.ExifTags import IFD, Base
from support.shapes import create_shapes_image, find_interior_point

import slotrae
from slotrae import Scene
from slotrae.data.images.reader import read_image, read_image_with_source
from slotrae.data.images.writer import write_image
from slotrae.editing.surface_extension import extend_surfaces
from slotrae.errors import ImageError, SlotRAEError
from slotrae.studio.changes import Click, Remove, Split
from slotrae.studio.downloads import build_download
from slotrae.studio.workspace import MIB, Workspace

IMAGE, LABELS = create_shapes_image(0, (120, 80))
POINT = find_interior_point(LABELS, 1)
P3 = imagecodecs.cms_profile("displayp3")
COPYRIGHT, DATE, SECRET = "© Zoë", "2020:01:02 03:04:05", "SECRET-POSITION"


def build_exif():
    exif = Image.Exif()
    exif[Base.Copyright], exif[Base.DateTime] = COPYRIGHT.encode(), DATE
    exif.get_ifd(IFD.Exif).update({Base.DateTimeOriginal: DATE, Base.MakerNote: SECRET.encode()})
    exif.get_ifd(IFD.GPSInfo).update({1: "N", 2: (1.0, 2.0, 3.0), 18: SECRET})
    return exif


def build_noisy_samples(channel_count):
    """16-bit samples whose low byte is noise, which no 8-bit round trip survives."""
    samples = np.array(IMAGE.convert(("L", "LA", "RGB", "RGBA")[channel_count - 1]), np.uint16) << 8
    return samples | np.random.default_rng(0).integers(0, 256, samples.shape, np.uint16)


@pytest.fixture(params=["edit", "scene file", "studio", "studio split"])
def remove_object(request, tiny_model, tmp_path):
    """Returns the edited file and the edited region."""

    def run(path):
        out, scene_path = tmp_path / f"out{path.suffix}", tmp_path / "saved.scene"
        slotrae.edit(path, out, [POINT], model=tiny_model, save=scene_path)
        assert SECRET.encode() not in scene_path.read_bytes()
        if request.param != "edit":
            out.unlink()
        if request.param == "scene file":
            slotrae.edit(scene_path, out, model=tiny_model)
        elif request.param != "edit":
            workspace = Workspace(tiny_model, 64 * MIB)
            history = workspace.open_image(path, path.name)
            workspace.apply_change(history, Click(point=POINT))
            workspace.apply_change(history, Remove())
            history.step.scene.save(scene_path)  # for its edited region
            if request.param == "studio split":
                workspace.apply_change(history, Split(slots=2))
            name, content = build_download(workspace, history, "image")
            assert name == f"{path.stem}.edited{path.suffix}"
            out.write_bytes(content)
        region = Scene.load(scene_path).edited_region.numpy()
        assert region.any() and not region.all()
        return out, region

    return run


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_metadata_is_kept_without_gps(remove_object, tmp_path, suffix):
    exif = build_exif()
    exif.update({Base.XResolution: 300, Base.YResolution: 300, Base.ResolutionUnit: 2})
    tiff_tags = {**exif, **{ifd: exif.get_ifd(ifd) for ifd in (IFD.Exif, IFD.GPSInfo)}}
    options = {"tiffinfo": tiff_tags} if suffix == ".tif" else {"exif": exif.tobytes()}
    IMAGE.save(path := tmp_path / f"in{suffix}", dpi=(300, 300), icc_profile=P3, **options)
    assert SECRET.encode() in path.read_bytes()
    out, _ = remove_object(path)
    with Image.open(out) as result:
        exif = result.getexif()
        tags = {**exif, **exif.get_ifd(IFD.Exif)}
        assert result.info["icc_profile"] == P3
        assert result.info.get("dpi", [tags[Base.XResolution]])[0] == pytest.approx(300, abs=0.01)
    assert tags[Base.Copyright].encode("latin-1").decode() == COPYRIGHT
    assert tags[Base.DateTime] == tags[Base.DateTimeOriginal] == DATE
    assert IFD.GPSInfo not in tags and SECRET.encode() not in out.read_bytes()


def test_jpeg_quality_and_subsampling_are_kept(remove_object, tmp_path):
    IMAGE.save(path := tmp_path / "in.jpg", quality=98, subsampling="4:4:4")
    with Image.open(remove_object(path)[0]) as result, Image.open(path) as original:
        assert result.quantization == original.quantization and JpegImagePlugin.get_sampling(result) == 0


@pytest.mark.parametrize(("suffix", "channel_count"), [(".png", 1), (".png", 2), (".png", 4), (".tif", 3)])
def test_16_bit_samples_outside_edit_are_unchanged(remove_object, tmp_path, suffix, channel_count):
    samples, path = build_noisy_samples(channel_count), tmp_path / f"in{suffix}"
    if suffix == ".png":
        path.write_bytes(imagecodecs.png_encode(samples, iccprofile=P3 if channel_count > 2 else None))
    else:
        tifffile.imwrite(path, samples, iccprofile=P3)
    out, region = remove_object(path)
    result = imagecodecs.imread(out)
    assert result.dtype == np.uint16 and np.array_equal(result[~region], samples[~region])
    assert not np.array_equal(result[region], samples[region])


@pytest.mark.parametrize("suffix", [".png", ".webp"])
def test_alpha_and_transparent_colors_outside_edit_are_unchanged(remove_object, tmp_path, suffix):
    samples = np.array(IMAGE.convert("RGBA"))
    samples[::8, ::8, 3], samples[4::8, 4::8, 3] = 0, 128
    Image.fromarray(samples).save(path := tmp_path / f"in{suffix}", lossless=True, exact=True)
    out, region = remove_object(path)
    assert set(samples[~region, 3]) == {0, 128, 255}
    assert np.array_equal(np.array(Image.open(out))[~region], samples[~region])


@pytest.mark.parametrize("local", [True, False])
def test_output_file_equals_render_result(tiny_model, tmp_path, local):
    IMAGE.save(path := tmp_path / "in.png", icc_profile=P3)
    selection = tiny_model.select(tiny_model.encode(path), [POINT])
    rendered = tiny_model.render(selection.scene.remove(selection.slot), local=local)
    out = slotrae.edit(path, tmp_path / "out.png", [POINT], model=tiny_model, local=local)
    assert (rendered.mode, rendered.info) == ("RGB", {})
    assert np.abs(np.array(read_image(out), int) - rendered).mean() < 0.5


def test_copyright_from_xmp_and_png_text_is_kept(tiny_model, tmp_path):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Author", "Zoë")
    rights = f'<rights xmlns="http://purl.org/dc/elements/1.1/"><li>{COPYRIGHT}</li></rights>'
    chunks.add_itxt("XML:com.adobe.xmp", f'<x GPSLatitude="{SECRET}">{rights}</x>')
    IMAGE.save(tmp_path / "in.png", pnginfo=chunks)
    content = slotrae.edit(tmp_path / "in.png", tmp_path / "out.jpg", [POINT], model=tiny_model).read_bytes()
    assert content.count("Zoë".encode()) == 2 and SECRET.encode() not in content


def test_format_that_cannot_store_the_source_gets_a_warning(tmp_path, caplog):
    samples = build_noisy_samples(4)
    samples[:16, :, 3] = 0
    image, source = read_image_with_source(samples)
    write_image(image, tmp_path / "out.jpg", source)
    assert "drops the source's transparency, 16-bit samples" in caplog.text
    assert Image.open(tmp_path / "out.jpg").getpixel((0, 0)) == (255, 255, 255)


def test_cmyk_samples_outside_edit_are_unchanged(tiny_model, tmp_path):
    samples = np.array(IMAGE.convert("CMYK"))
    samples[..., 3] = 20
    tifffile.imwrite(tmp_path / "in.tif", samples, photometric="separated")
    slotrae.edit(tmp_path / "in.tif", tmp_path / "out.tif", [POINT], model=tiny_model, save=tmp_path / "a.scene")
    outside = ~Scene.load(tmp_path / "a.scene").edited_region.numpy()
    assert np.array_equal(tifffile.imread(tmp_path / "out.tif")[outside], samples[outside])


def test_srgb_profile_is_kept_though_nothing_is_converted(tiny_model, tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    IMAGE.save(tmp_path / "in.png", icc_profile=profile)
    out = slotrae.edit(tmp_path / "in.png", tmp_path / "out.png", [POINT], model=tiny_model)
    assert Image.open(out).info["icc_profile"] == profile


@pytest.mark.parametrize(
    ("source", "out", "message"),
    [
        ("wide.png", "out.webp", "17,000 pixels as .webp, whose limit is 16,383"),
        ("missing.png", "out.png", "does not exist"),
        (".", "out.png", "is a directory"),
        ("wide.png", "wide.png", "overwrite an input"),
        ("wide.png", "wide.png/out.png", "not a directory"),
        ("wide.png", "out.txt", "cannot tell an image format"),
    ],
)
def test_paths_are_checked_before_the_model_loads(tmp_path, source, out, message):
    Image.new("RGB", (17_000, 8)).save(tmp_path / "wide.png")
    with pytest.raises(SlotRAEError, match=message):
        slotrae.edit(tmp_path / source, tmp_path / out, [(1, 1)], model=lambda: pytest.fail("the model was loaded"))


@pytest.mark.parametrize("size", [(1, 140_000), (140_000, 1), (2, 1_000_000), (17_000, 20)])
def test_extreme_shapes_can_be_edited(tiny_model, tmp_path, size, monkeypatch):
    def extend_bounded_surfaces(image, *maps):
        assert max(image.shape) < 2000  # its memory grows with the square of this
        return extend_surfaces(image, *maps)

    monkeypatch.setattr("slotrae.editing.inpainting.extend_surfaces", extend_bounded_surfaces)
    IMAGE.resize(size, Image.Resampling.NEAREST).save(tmp_path / "in.png")
    point = (0, POINT[1] * size[1] // IMAGE.height)
    out = slotrae.edit(tmp_path / "in.png", tmp_path / "out.png", resize=[(point, 0.9)], model=tiny_model, slots=3)
    assert Image.open(out).size == size


def test_side_over_the_limit_is_refused():
    with pytest.raises(ImageError, match="side of more than 1,000,000"):
        read_image(Image.new("L", (1, 1_000_001)))
