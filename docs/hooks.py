"""MkDocs hooks that generate the command and settings references from the source."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import griffe

from slotrae import cli, config
from slotrae.training.settings import resolve_settings

log = logging.getLogger("mkdocs.hooks")


def on_page_markdown(markdown: str, **context: Any) -> str:
    markdown = re.sub(r"<!-- help: (\w+) -->", lambda match: format_command_help(match[1]), markdown)
    return re.sub("<!-- settings -->", lambda _: "\n".join(iter_settings_lines()), markdown)


def format_command_help(command: str) -> str:
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        cli.main([command, "--help"])
    if not output.getvalue():
        log.warning("slotrae %s --help printed nothing", command)
    return f"```text\n{output.getvalue()}```"


def iter_settings_lines() -> Iterator[str]:
    """Yield one Markdown table per group of settings. A field without a docstring fails a strict build."""
    module = griffe.load("slotrae.config", search_paths=[Path(config.__file__).parents[1]])
    starter, paper = (resolve_settings(name, None, {}).to_flat_dict() for name in ("starter", "paper"))
    for group, config_class in (get_type_hints(config.ModelConfig) | {"training": config.TrainingConfig}).items():
        documented_class = module[config_class.__name__]
        yield f"\n## {group}\n\n`slotrae.config.{config_class.__name__}`. {documented_class.docstring.value}\n"
        yield "| Setting | `starter` | `paper` | Meaning |\n|---|---|---|---|"
        for field in fields(config_class):
            name = f"{group}.{field.name}"
            if (docstring := documented_class[field.name].docstring) is None:
                log.warning("%s has no docstring in slotrae.config", name)
                continue
            meaning = " ".join(docstring.value.split())
            if get_origin(field.type) is Literal:
                meaning += f" One of {', '.join(f'`{choice}`' for choice in get_args(field.type))}."
            yield f"| `{name}` | {starter[name]} | {paper[name]} | {meaning} |"
