"""What tokenizer_config.json says, with special_tokens_map.json and added_tokens.json where transformers reads them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from baton.checkpoints.json_files import parse, read_json
from baton.checkpoints.tokenizer.parts import AddedToken, Parts
from baton.request.errors import SetupError

USUAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_REFUSED = ("split_special_tokens", "sanitize_control_tokens")


class TokenizerOptions(Struct):
    tokenizer_class: str | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None
    do_lower_case: bool = True
    tokenize_chinese_chars: bool = True
    strip_accents: bool | None = None
    fix_mistral_regex: bool | None = None
    auto_map: dict[str, Any] | list[Any] | None = None

    @property
    def has_own_code(self) -> bool:
        return isinstance(self.auto_map, list) or (self.auto_map or {}).get("AutoTokenizer") is not None


class _Lists(Struct):
    added_tokens_decoder: dict[int, AddedToken] | None = None
    additional_special_tokens: list[str | AddedToken] | None = None
    extra_special_tokens: list[str | AddedToken] | dict[str, str | AddedToken] | None = None


@dataclass
class Settings:
    options: TokenizerOptions
    numbered: list[AddedToken]  # by id
    named: dict[str, AddedToken | None]  # None turns off the class's default
    unnamed: list[AddedToken]  # special too


def read_settings(folder: Path, parts: Parts) -> Settings:
    source = f"the tokenizer's settings in {folder}"
    values = read_json(folder / "tokenizer_config.json", optional=True)
    for name in _REFUSED:
        if values.get(name):
            raise SetupError(f"{folder / 'tokenizer_config.json'} sets {name}, which is not supported; remove it")
    lists = parse(values, _Lists, source)
    unnamed, named = _extras(lists)
    own = {name: text for name, text in values.items() if name.endswith("_token") and isinstance(text, str)}
    named = {name: text for name, text in own.items() if name not in USUAL_NAMES} | named  # no older file beats these
    numbered = lists.added_tokens_decoder
    if numbered is None:  # the two older files count only then
        older = read_json(folder / "special_tokens_map.json", optional=True)
        older_lists = parse(older, _Lists, str(folder / "special_tokens_map.json"))
        if older_lists.extra_special_tokens or not unnamed:
            more_unnamed, more_named = _extras(older_lists)
            unnamed, named = unnamed + more_unnamed, named | more_named
        values |= {name: _as_special(value) for name, value in older.items() if name.endswith("_token")}
    given = {name: values[name] for name in USUAL_NAMES if name in values}
    given |= {name: value for name, value in values.items() if name.endswith("_token") and _is_token(value)}
    tokens = parse(given, dict[str, str | AddedToken | None], source)
    by_name = {name: _token(token) if token else None for name, token in (tokens | named).items()}
    if numbered is None:
        special = {token.content for token in (*map(by_name.get, USUAL_NAMES), *unnamed) if token}
        numbered = _older_added_tokens(folder, special) | {token.id: token for token in parts.added}
    in_order = [replace(token, id=number) for number, token in sorted(numbered.items())]
    return Settings(parse(values, TokenizerOptions, source), in_order, by_name, unnamed)


def _extras(lists: _Lists) -> tuple[list[AddedToken], dict[str, str | AddedToken]]:
    extra = lists.extra_special_tokens or lists.additional_special_tokens or []
    return ([], extra) if isinstance(extra, dict) else ([_token(token) for token in extra], {})


def _older_added_tokens(folder: Path, special: set[str]) -> dict[int, AddedToken]:
    path = folder / "added_tokens.json"
    ids = parse(read_json(path, optional=True), dict[str, int], str(path))
    return {
        number: AddedToken(text, normalized=text not in special, special=text in special)
        for text, number in ids.items()
    }


def _is_token(value: Any) -> bool:
    """Tells a model's own `image_token` from a switch such as `add_bos_token`."""
    return isinstance(value, str) or (isinstance(value, dict) and "content" in value)


def _as_special(value: Any) -> Any:
    return value | {"special": True} if isinstance(value, dict) else value


def _token(token: str | AddedToken) -> AddedToken:
    return AddedToken(token, special=True) if isinstance(token, str) else token
