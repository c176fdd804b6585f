"""Turns a folder's several tokenizer files into the one tokenizer.json that gives the ids that transformers gives."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from baton.checkpoints.tokenizer.added import add_tokens
from baton.checkpoints.tokenizer.classes import Inputs, class_of
from baton.checkpoints.tokenizer.parts import Parts
from baton.checkpoints.tokenizer.settings import USUAL_NAMES, read_settings


@dataclass(frozen=True)
class FolderTokenizer:
    json: str
    special_tokens: dict[str, str]  # by the names that templates know them by, such as bos_token
    added_ids: dict[str, int]


def tokenizer_in(folder: Path, config: dict[str, Any]) -> FolderTokenizer:
    parts = Parts.read(folder)
    settings = read_settings(folder, parts)
    kind = class_of(folder, settings, config, parts)
    settings.named = dict.fromkeys(USUAL_NAMES) | kind.default_tokens() | settings.named  # new ids go in this order
    if kind.build:
        parts.added = []  # a class starts from the vocabulary alone
    added_ids = add_tokens(folder, parts, settings, kind.resets_special_tokens)
    special = {name: token.content for name, token in settings.named.items() if token and token.content}
    if kind.build:
        parts.rebuild(kind.build(Inputs(settings.options, parts, special, added_ids)))
    return FolderTokenizer(parts.json(), special, added_ids)
