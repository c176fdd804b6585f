"""The tokens that are matched whole in a text, gathered from all the files that list them."""

import logging
from pathlib import Path

from msgspec.structs import astuple, replace

from baton.checkpoints.tokenizer.parts import AddedToken, Parts
from baton.checkpoints.tokenizer.settings import Settings

log = logging.getLogger(__name__)


def add_tokens(folder: Path, parts: Parts, settings: Settings, resets_special_tokens: bool) -> dict[str, int]:
    """Puts them in `parts`, and returns their ids."""
    named = [token for token in settings.named.values() if token]
    tokens = {token.content: token for token in (*parts.added, *settings.numbered)}
    new = {astuple(token): token for token in (*named, *settings.unnamed) if token.content not in tokens}
    tokens |= {token.content: token for token in new.values()}  # of two spellings of one token, the later wins
    for token in named:
        tokens[token.content] = replace(tokens[token.content], special=True)
    if resets_special_tokens:
        for token in (*named, *settings.unnamed):
            tokens[token.content] = AddedToken(token.content, tokens[token.content].id, special=True)
    tokens.pop("", None)

    # The tokenizers library ignores a stated id: a token that is new to the vocabulary gets the next free one.
    parts.added, free = [], len(parts.ids) if tokens else 0
    for text, token in tokens.items():
        number = parts.ids.get(text, free)
        free += text not in parts.ids
        normalized = not token.special if token.normalized is None else token.normalized
        parts.added.append(replace(token, id=number, normalized=normalized))
    ids = {token.content: token.id for token in parts.added}
    if moved := next((token for token in tokens.values() if token.id not in (-1, ids[token.content])), None):
        message = "%s lists the token %r as %d, but it gets the id %d, as in transformers"
        log.warning(message, folder, moved.content, moved.id, ids[moved.content])
    parts.added.sort(key=lambda token: token.id)
    return ids
