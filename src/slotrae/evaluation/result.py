"""The return value of `evaluate`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, FiniteFloat, ValidationError

from slotrae.errors import DataError
from slotrae.evaluation.report import render_tables
from slotrae.evaluation.tables import METRICS, format_result
from slotrae.runtime.files import write_json

_REPR_METRICS = ("mbo_i", "mbo_c", "miou", "ap", "psnr", "lpips", "removal", "insertion", "iou_1_click", "iou_box")


class _Comparable(BaseModel):
    """The fields of a saved result that a paired test needs."""

    protocol: str
    per_image: dict[str, dict[str, FiniteFloat]]


class Result(Mapping[str, Any]):
    """A read-only mapping of mean scores, their `intervals`, the settings, and each image's scores in `per_image`.

    `print` shows it as text tables, and a notebook as HTML tables.
    """

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = dict(fields)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a result.

        Args:
            path: A file that `save` or `slotrae evaluate --json` wrote.

        Returns:
            The result.

        Raises:
            DataError: `path` is unreadable or holds no result.
        """
        try:
            fields = json.loads(Path(path).read_bytes())
            _Comparable.model_validate(fields, strict=True)
        except OSError as error:
            raise DataError(f"cannot read {path} ({error.strerror}); pass a result saved with --json") from error
        except (ValidationError, ValueError, RecursionError) as error:
            raise DataError(f"{path} is not a result; save one with: slotrae evaluate DATA --json > FILE") from error
        return cls(fields)

    def save(self, path: str | Path) -> None:
        """Write the result as JSON.

        Args:
            path: The file to create or replace.

        Raises:
            OutputError: `path` cannot be written.
        """
        write_json(Path(path), self._fields)

    def to_json(self) -> str:
        """Return the result as indented JSON."""
        return json.dumps(self._fields, indent=2, allow_nan=False)

    def __getitem__(self, key: str) -> Any:
        return self._fields[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __str__(self) -> str:
        return format_result(self)

    def __repr__(self) -> str:
        image_count = f"images={self.get('images')}"
        scores = (f"{key}={self[key]:.{METRICS[key].decimals}f}" for key in _REPR_METRICS if self.get(key) is not None)
        return f"Result({', '.join([image_count, *scores])})"

    def _repr_html_(self) -> str:
        return render_tables(self)
