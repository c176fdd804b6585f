"""Request bodies: bytes to JSON to typed values, with errors that name the field."""

import codecs
import contextlib
import json
import math
import re
import zlib
from collections.abc import Callable
from email.message import Message
from typing import Any, NoReturn

import msgspec

from baton.request.errors import InvalidRequest, TooLarge

MAX_NESTING = 64
# Small values cost far more than their bytes, and nothing else runs while they are built. Beyond 16 MiB, which
# takes --max-body-bytes, these limits grow with the body.
MAX_VALUES = 2_000_000
MAX_STRINGS_AND_CONTAINERS = 400_000
MAX_FRACTIONS = 50_000  # `json.dumps` holds the GIL for up to 3 microseconds each, when it writes a prompt or a schema
_LIMITS_GROW_FROM = 16 << 20
_MAX_LENIENT_STRINGS = 10_000

_CONTAINERS = frozenset({dict, list})
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
# An escaped backslash and a whole pair are matched only so that no half is found within them.
_ESCAPED_HALF = re.compile(r"\\(?:\\|u[dD][89abAB]..\\u[dD][c-fC-F]..|(u[dD][89a-fA-F][0-9a-fA-F]{2}))")
_SLOW_CHARSETS = ("punycode", "idna")  # Python's codecs for host names, whose time is quadratic
_DIGITS_TO_ZERO, _LONG_NUMBER = bytes.maketrans(b"123456789", b"0" * 9), b"0" * 400
_VALIDATION = re.compile(r"(?P<reason>.*?)(?: - at (?:`key` in )?`\$\.?(?P<path>.*)`)?", re.DOTALL)
_MISSING = re.compile(r"Object missing required field `(.*)`")


def too_large(limit: int) -> TooLarge:
    return TooLarge(f"The request body is larger than the limit of {limit} bytes.")


def decompress(raw: bytes, encoding: str, limit: int) -> bytes:
    """Undo a Content-Encoding, producing at most `limit` bytes."""
    if encoding.lower() in ("", "identity"):
        return raw
    if encoding.lower() not in ("gzip", "x-gzip", "deflate"):
        raise InvalidRequest(f"Content-Encoding {encoding!r} is not supported. Use gzip or none.")
    try:
        plain = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(raw, limit + 1)
    except zlib.error as error:
        raise InvalidRequest(f"The request body is not valid {encoding}: {error}.") from None
    if len(plain) > limit:
        raise too_large(limit)
    return plain


def parse_json(raw: bytes, content_type: str = "", bounded: bool = False) -> Any:
    """The media type is not checked, since `curl -d` calls every body a form. `bounded` limits the count of values."""
    fractions, most = 0, _limit(MAX_FRACTIONS, raw)
    hopeless = most + _limit(MAX_STRINGS_AND_CONTAINERS, raw)  # even if `logit_bias` has all the names

    def fraction(literal: str) -> float:
        nonlocal fractions
        fractions += 1
        if bounded and fractions > hopeless:
            raise _too_many_fractions(most)
        return _finite(literal)

    try:
        encoding = json.detect_encoding(raw)  # UTF-16 and byte order marks, as PowerShell and Notepad write
        if bounded and encoding == "utf-8":
            _check_counts(raw)
        try:
            value = _decode_steadily(raw, fraction) if bounded else msgspec.json.decode(raw)
        except (msgspec.DecodeError, UnicodeDecodeError):
            text, fractions = _to_text(raw, encoding, content_type), 0
            if bounded:
                _check_counts(text.encode(errors="surrogatepass"))
            value = _parse_leniently(text, fraction)
    except RecursionError:
        raise _too_deep() from None
    if raw.count(b"[") + raw.count(b"{") > MAX_NESTING:
        _check_nesting(value)
    if bounded and fractions > most and fractions - _biases(value) > most:
        raise _too_many_fractions(most)
    return value


def convert(value: Any, to: Any, strings: int = 0) -> Any:
    """In a struct, null is the same as absent, and `"16"` and `16.0` are the same as `16`.

    Where a body has very many `strings`, that holds only at its top: a quoted number can take 20 microseconds.
    """
    if to is Any:
        return value
    strict = strings > _MAX_LENIENT_STRINGS
    if isinstance(to, type) and issubclass(to, msgspec.Struct):
        if not isinstance(value, dict):
            raise InvalidRequest("The request body must be a JSON object.")
        config = to.__struct_config__
        names = value if config.forbid_unknown_fields or config.tag else to.__struct_encode_fields__
        value = {name: item for name in names if (item := value.get(name)) is not None}
        for field in msgspec.structs.fields(to) if strict else ():
            if isinstance(item := value.get(field.encode_name), str | int | float):
                with contextlib.suppress(msgspec.ValidationError):  # it comes again below, with the field's name
                    value[field.encode_name] = msgspec.convert(item, field.type, strict=False)
    try:
        return msgspec.convert(value, to, strict=strict, str_keys=True)
    except msgspec.ValidationError as error:
        raise _name_field(str(error)) from None


def _limit(usual: int, raw: bytes) -> int:
    return max(usual, usual * len(raw) // _LIMITS_GROW_FROM)


def _check_counts(raw: bytes) -> None:
    """Of UTF-8, before anything is built."""
    most_values, most_large = _limit(MAX_VALUES, raw), _limit(MAX_STRINGS_AND_CONTAINERS, raw)

    def containers(text: bytes) -> int:
        return text.count(b"[") + text.count(b"{")

    if raw.count(b",") < most_values and raw.count(b'"') // 2 + containers(raw) <= most_large:
        return  # even with what lies within strings
    pieces = raw.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 2 * most_large + 2)
    outside = b"".join(pieces[::2])
    if len(pieces) // 2 + containers(outside) > most_large:
        raise TooLarge(f"The request body has more than the limit of {most_large} names, strings, lists and objects.")
    if outside.count(b",") >= most_values:
        raise TooLarge(f"The request body has more than the limit of {most_values} values.")


def _biases(value: Any) -> int:
    """The fractions of a `logit_bias`, which may name a whole vocabulary, and is never written as text."""
    bias = value.get("logit_bias") if isinstance(value, dict) else None
    return sum(type(each) is float for each in bias.values()) if isinstance(bias, dict) else 0


def _too_many_fractions(most: int) -> TooLarge:
    return TooLarge(f"The request body has more than the limit of {most} numbers with a point or an exponent.")


def _decode_steadily(raw: bytes, fraction: Callable[[str], float]) -> Any:
    """msgspec takes 20 microseconds for a float like 1.5e300, and 100 for the longest integers, holding the GIL."""
    if _LONG_NUMBER in raw.translate(_DIGITS_TO_ZERO):
        raise msgspec.DecodeError  # the other parser refuses such a number, and takes it within a string
    return msgspec.json.Decoder(float_hook=fraction).decode(raw)


def _to_text(raw: bytes, encoding: str, content_type: str) -> str:
    header = Message()
    header["content-type"] = content_type
    if encoding == "utf-8":
        encoding = header.get_content_charset(encoding)
    try:
        if codecs.lookup(encoding).name in _SLOW_CHARSETS:
            raise LookupError(f"{encoding} is not a charset")
        return raw.decode(encoding)
    except (LookupError, ValueError) as error:
        raise InvalidRequest(
            f"The request body cannot be read as text: {error}. Send UTF-8, or name the charset in Content-Type."
        ) from None


def _parse_leniently(text: str, fraction: Callable[[str], float]) -> Any:
    """Take what has only one meaning: raw line breaks and tabs in strings, and the quotes that cmd.exe leaves on."""
    if not (bare := text.strip()):
        raise InvalidRequest("The request body is empty. Send a JSON object.")
    if bare[0] == bare[-1] == "'":
        text = bare[1:-1]
    # JavaScript cuts strings inside an emoji, and no tokenizer takes half of one.
    text = _ESCAPED_HALF.sub(lambda match: "\\ufffd" if match[1] else match[0], _LONE_SURROGATE.sub("\ufffd", text))
    try:
        return json.loads(text, strict=False, parse_constant=_refuse_number, parse_float=fraction, parse_int=_integer)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno} " if "\n" in bare else ""
        where = f"{line}column {error.colno}, near {text[max(error.pos - 12, 0) : error.pos + 12]!r}"
        unquoted = "{" in text and '"' not in text
        hint = " It has no double quotes; if a shell removed them, send a file: -d @body.json." if unquoted else ""
        raise InvalidRequest(f"The request body is not valid JSON: {error.msg}: {where}.{hint}") from None


def _finite(literal: str) -> float:
    return value if math.isfinite(value := float(literal)) else _refuse_number(literal)


def _integer(literal: str) -> int:
    _finite(literal)  # `int` has an error of its own for thousands of digits
    return int(literal)


def _refuse_number(literal: str) -> NoReturn:
    raise InvalidRequest(f"The request body is not valid JSON: {literal[:40]} is not a finite number.")


def _check_nesting(value: Any) -> None:
    level = [value] if type(value) in _CONTAINERS else []
    for _ in range(MAX_NESTING):
        groups = (node.values() if type(node) is dict else node for node in level)
        nested = (group for group in groups if not _CONTAINERS.isdisjoint(map(type, group)))
        level = [child for group in nested for child in group if type(child) in _CONTAINERS]
    if level:
        raise _too_deep()


def _too_deep() -> InvalidRequest:
    return InvalidRequest(f"The request body is nested deeper than the limit of {MAX_NESTING} levels.")


def _name_field(message: str) -> InvalidRequest:
    parts = _VALIDATION.fullmatch(message)
    assert parts is not None
    reason, path = parts["reason"][:200], parts["path"]
    if missing := _MISSING.fullmatch(reason):
        path = f"{path}.{missing[1]}" if path else missing[1]
        return InvalidRequest(f"`{path}` is required.", path)
    reason = reason[0].lower() + reason[1:]
    return InvalidRequest(f"`{path}`: {reason}." if path else f"The request body: {reason}.", path or None)
