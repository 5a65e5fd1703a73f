"""Renders a result as HTML: a self-contained page without scripts, or tables for a notebook."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from slotrae.evaluation.context import ReportExample
from slotrae.evaluation.tables import Fields, build_tables
from slotrae.runtime.files import PathArgument, write_bytes
from slotrae.runtime.output_policy import check_output_path

_SUBJECT_KEYS = ("model", "mask_source", "reconstruction_source", "instance_source")
_TEMPLATES = Environment(
    loader=PackageLoader("slotrae.evaluation"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def check_report_path(path: Path, inputs: Iterable[PathArgument | None]) -> None:
    """Reject a `path` that is one of `inputs`, or inside one of them unless it is an earlier HTML page.

    Reports are often kept beside a model or its predictions, and no HTML file there is read.
    """
    is_html = path.suffix.lower() in (".html", ".htm") and not path.is_symlink()
    check_output_path(path, (each for each in inputs if each and not (is_html and Path(each).is_dir())))


def write_report(path: Path, result: Fields, examples: Mapping[str, Sequence[ReportExample]]) -> None:
    page = _render_template(
        "report.html",
        result,
        heading_level=2,
        subject=next(filter(None, map(result.get, _SUBJECT_KEYS))),
        galleries={title: groupby(each, lambda example: example.rank) for title, each in examples.items()},
        encode_data_uri=_encode_data_uri,
    )
    write_bytes(path, page.encode())


def render_tables(result: Fields) -> str:
    """Return the notes and tables as an HTML fragment without styles, for a notebook."""
    return _render_template("tables.html", result, heading_level=4)


def _render_template(name: str, result: Fields, **variables: object) -> str:
    variables |= {"result": result, "notes": result.get("notes", ()), "tables": build_tables(result)}
    # File names may hold surrogate escapes, which UTF-8 cannot encode.
    return _TEMPLATES.get_template(name).render(variables).encode(errors="replace").decode()


def _encode_data_uri(image: Image.Image) -> str:
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
