"""The files that the page downloads, at the image's full size."""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from slotrae.data.images.writer import write_image
from slotrae.data.output_names import LABELS_SUFFIX
from slotrae.editing.compositing import apply_to_source
from slotrae.errors import SettingsError
from slotrae.pipelines.output_formats import choose_source_suffix, write_labels
from slotrae.scene.scene_file import SCENE_SUFFIX
from slotrae.studio.history import ImageHistory
from slotrae.studio.workspace import Workspace


def build_download(workspace: Workspace, history: ImageHistory, kind: str) -> tuple[str, bytes]:
    """Return a file's name and content."""
    scene = history.step.scene
    with TemporaryDirectory() as directory:
        base = Path(directory, "download")
        match kind:
            case "image":
                suffix = f".edited{choose_source_suffix(scene.source, scene.photo.size)}"
                image = workspace.render_image(scene)
                write_image(image, base.with_suffix(suffix), apply_to_source(scene, image))
            case "masks":
                write_labels(scene, scene.photo.size, base.with_suffix(suffix := LABELS_SUFFIX))
            case "cutout":
                scene, slots = workspace.resolve_selection(history)
                write_image(scene.cut_out(slots), base.with_suffix(suffix := ".cut-out.png"))
            case "scene":
                scene.save(base.with_suffix(suffix := SCENE_SUFFIX))
            case _:
                raise SettingsError(f"kind={kind!r} is not a download; expected image, masks, cutout or scene")
        if kind in ("image", "scene"):
            history.saved_step_ids.add(history.step.id)
        stem = re.sub(r"[^\w .-]", "_", Path(history.name).stem)[:60].strip(" .") or "image"
        return stem + suffix, base.with_suffix(suffix).read_bytes()
