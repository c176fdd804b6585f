"""A model's tokenizer and chat template as plain data, small enough to send to a router.

Whatever the source looked like, they have these names and this one spelling:

    tokenizer.json          for tokenizers.Tokenizer.from_str
    tokenizer_config.json   only the template's variables, such as {"bos_token": "<s>"}
    generation_config.json  the model's own, with every id that ends a reply listed in eos_token_id
    chat_template.jinja     absent for base models
    tool_use.jinja          the second template that a few models have for requests with tools
"""

import json
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from baton.checkpoints.json_files import parse, read_json, read_text
from baton.request.errors import SetupError

_SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


TextFiles = dict[str, str]


class _AddedToken(Struct):
    id: int
    content: str


class _AddedTokens(Struct):
    added_tokens: list[_AddedToken] = []


class _NamedTemplate(Struct):
    name: str
    template: str


class _Special(Struct):
    content: str


class _Settings(Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    eos_token_id: int | list[int] | None = None


def text_files_in(folder: Path) -> TextFiles:
    tokenizer_json = read_text(folder / "tokenizer.json")
    try:
        added = msgspec.json.decode(tokenizer_json, type=_AddedTokens).added_tokens
    except msgspec.DecodeError as error:
        raise SetupError(f"{folder / 'tokenizer.json'} is damaged: {error}") from None
    special = _special_tokens(folder)
    listed = _settings(folder / "generation_config.json").eos_token_id
    if listed is None:
        listed = _settings(folder / "config.json").eos_token_id
    eos_ids = {listed} if isinstance(listed, int) else set(listed or [])
    eos_ids |= {token.id for token in added if token.content == special.get("eos_token")}
    generation = read_json(folder / "generation_config.json", optional=True) | {"eos_token_id": sorted(eos_ids)}
    return bundle(tokenizer_json, special, generation, _templates(folder))


def bundle(
    tokenizer_json: str, special_tokens: dict[str, str], generation: dict[str, Any], templates: dict[str, str]
) -> TextFiles:
    names = {"default": "chat_template.jinja", "tool_use": "tool_use.jinja"}
    return {
        "tokenizer.json": tokenizer_json,
        "tokenizer_config.json": json.dumps(special_tokens),
        "generation_config.json": json.dumps(generation),
    } | {file: templates[name] for name, file in names.items() if name in templates}


def _settings(path: Path) -> _Settings:
    return parse(read_json(path, optional=True), _Settings, str(path))


def _special_tokens(folder: Path) -> dict[str, str]:
    found: dict[str, Any] = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        values = read_json(folder / file, optional=True)
        found |= {name: values[name] for name in _SPECIAL_NAMES if values.get(name)}
    tokens = parse(found, dict[str, str | _Special], f"special tokens of {folder}")
    return {name: token if isinstance(token, str) else token.content for name, token in tokens.items()}


def _templates(folder: Path) -> dict[str, str]:
    """As in transformers, .jinja files win over what the JSON files hold."""
    inline = _settings(folder / "tokenizer_config.json").chat_template
    inline = inline or _settings(folder / "chat_template.json").chat_template or []
    templates = {"default": inline} if isinstance(inline, str) else {each.name: each.template for each in inline}
    files = {"default": folder / "chat_template.jinja", "tool_use": folder / "additional_chat_templates/tool_use.jinja"}
    return templates | {name: read_text(path) for name, path in files.items() if path.exists()}
