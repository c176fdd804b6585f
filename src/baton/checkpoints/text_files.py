"""A model's tokenizer and chat template as plain data, small enough to send to a router.

Whatever the source looked like, they have these names and this one spelling:

    tokenizer.json          for tokenizers.Tokenizer.from_str
    tokenizer_config.json   only the template's variables, such as {"bos_token": "<s>"}
    generation_config.json  the model's own, with every id that ends a reply listed in eos_token_id
    chat_template.jinja     absent for base models
    tool_use.jinja          the second template that a few models have for requests with tools
"""

import json
import logging
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from baton.checkpoints.json_files import parse, read_json, read_text
from baton.checkpoints.tokenizer import tokenizer_in

log = logging.getLogger(__name__)

TextFiles = dict[str, str]


class _NamedTemplate(Struct):
    name: str
    template: str


class _TextSettings(Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    eos_token_id: int | list[int] | None = None
    text_config: "_TextSettings | None" = None


def text_files_in(folder: Path) -> TextFiles:
    tokenizer = tokenizer_in(folder, read_json(folder / "config.json", optional=True))
    config = _settings(folder / "config.json")
    sources = (_settings(folder / "generation_config.json"), config, config.text_config or config)
    listed = next((source.eos_token_id for source in sources if source.eos_token_id is not None), [])
    eos_ids = {listed} if isinstance(listed, int) else set(listed)
    if eos := tokenizer.special_tokens.get("eos_token"):
        eos_ids.add(tokenizer.added_ids[eos])
    generation = read_json(folder / "generation_config.json", optional=True) | {"eos_token_id": sorted(eos_ids)}
    templates = _templates(folder)
    if not all(map(str.strip, templates.values())):
        log.warning("a chat template of %s is empty, so chats that need it will be refused", folder)
    return bundle(tokenizer.json, tokenizer.special_tokens, generation, templates)


def bundle(
    tokenizer_json: str, special_tokens: dict[str, str], generation: dict[str, Any], templates: dict[str, str]
) -> TextFiles:
    names = {"default": "chat_template.jinja", "tool_use": "tool_use.jinja"}
    return {
        "tokenizer.json": tokenizer_json,
        "tokenizer_config.json": json.dumps(special_tokens),
        "generation_config.json": msgspec.json.encode(generation).decode(),  # NaN and Infinity become null
    } | {file: templates[name] for name, file in names.items() if name in templates}


def _settings(path: Path) -> _TextSettings:
    return parse(read_json(path, optional=True), _TextSettings, str(path))


def _templates(folder: Path) -> dict[str, str]:
    """As in transformers, .jinja files take the place of all that the JSON files hold."""
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    if any(path.exists() for path in files.values()):
        return {name: read_text(path) for name, path in files.items() if path.exists()}
    inline = _settings(folder / "tokenizer_config.json").chat_template
    inline = inline or _settings(folder / "chat_template.json").chat_template or []
    return {"default": inline} if isinstance(inline, str) else {each.name: each.template for each in inline}
