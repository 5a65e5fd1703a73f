"""`slotrae info`."""

from json import dumps
from typing import Any

import slotrae
from slotrae.cli.flags import Model


def info(model: Model = None, /, json: bool = False) -> str:
    """Describe a model or a training run.

    Args:
        json: Print JSON.
    """
    description = slotrae.info(model)
    return dumps(description, indent=2) if json else "\n".join(_format_lines(description))


def _format_lines(record: dict[str, Any], indent: str = "") -> list[str]:
    lines = []
    for name, value in record.items():
        is_nested = isinstance(value, dict) and any(isinstance(item, dict) for item in value.values())
        if is_nested:
            lines += [f"{indent}{name}:", *_format_lines(value, indent + "  ")]
        else:
            text = " ".join(f"{key}={item}" for key, item in value.items()) if isinstance(value, dict) else value
            lines.append(f"{indent}{name}: {text}")
    return lines
