"""Reads a call's arguments in each notation, and passes them on as JSON while they arrive."""

import json
import re
import string
from collections.abc import Collection
from typing import Any

from baton.text.tools.cursor import Cursor, Emit, EndOfText, Reading
from baton.text.tools.notation import BARE_OPENINGS, BARE_SCALARS, kinds_of

_SCALAR_CHARACTERS = string.ascii_letters + string.digits + ".+-"
_LONGEST_SCALAR = 400
_CONSTANTS = {"None": "null", "True": "true", "False": "false"}
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}


def read_json(cursor: Cursor, emit: Emit) -> Reading[None]:
    """An object or an array, as it stands."""
    depth = 0
    while True:
        emit(marker := (yield from cursor.stream('"{}[]', emit)))
        if marker != '"':
            depth += 1 if marker in "{[" else -1
            if depth <= 0:
                return
            continue
        while (marker := (yield from cursor.stream('"\\', emit))) == "\\":
            emit(marker)
            emit((yield from cursor.next()))
        emit(marker)


def read_literal(cursor: Cursor, emit: Emit, key_end: str, fence: str = "") -> Reading[None]:
    """Arguments with bare keys, after their opening bracket. With a `fence`, inner objects have bare keys too."""
    emit("{")
    bare_keys, at_key = [True], True  # for each open bracket
    while bare_keys:
        yield from cursor.skip(" ")
        was_at_key, at_key = at_key, False
        if fence and (yield from cursor.take(fence)):
            yield from read_raw_string(cursor, emit, [fence])
        elif closer := (yield from cursor.take(*")]}")):
            bare_keys.pop()
            emit("]" if closer == "]" else "}")
        elif was_at_key:
            key, _ = yield from cursor.read(key_end)
            emit(f"{_json(key)}: ")
        elif mark := (yield from cursor.take(*"[{,:\"'")):
            if mark in "\"'":
                emit('"')
                yield from read_escaped(cursor, lambda text: emit(_json(text)[1:-1]), mark)
                emit('"')
                continue
            if mark in "[{":
                bare_keys.append(mark == "{" and bool(fence))
            at_key = bare_keys[-1] and mark != ":"
            emit(mark if mark in "[{" else f"{mark} ")
        elif word := (yield from cursor.span(_SCALAR_CHARACTERS)):
            cursor.advance(len(word))
            emit(_CONSTANTS.get(word, word))
        else:
            yield from cursor.next()


def read_tagged(
    cursor: Cursor, emit: Emit, schema: Any, tags: tuple[str, str, str], fences: list[str], end: str
) -> Reading[None]:
    """Arguments of which each has `tags` before its key, after its key and before its value."""
    before_key, after_key, before_value = tags
    emit("{")
    separator = ""
    while (yield from cursor.read(before_key, end))[1] != end:
        key, _ = yield from cursor.read(after_key)
        if before_value:
            yield from cursor.read(before_value)
        emit(f"{separator}{_json(key)}: ")
        yield from _read_bare_value(cursor, emit, kinds_of(schema, key), fences)
        separator = ", "
    emit("}")


def _read_bare_value(cursor: Cursor, emit: Emit, kinds: Collection[str], fences: list[str]) -> Reading[None]:
    """A value that ends at a fence. It is a string unless it is spelled like one of the other `kinds`."""
    if not (yield from cursor.peek()):
        raise EndOfText
    if (yield from cursor.sees(*(opening for kind, opening in BARE_OPENINGS.items() if kind in kinds))):
        yield from read_json(cursor, emit)
        yield from cursor.read(*fences)
        return
    if scalars := [regex for kind, regex in BARE_SCALARS.items() if kind in kinds]:
        word = yield from cursor.span(_SCALAR_CHARACTERS, most=_LONGEST_SCALAR)
        is_whole = "string" not in kinds or (yield from cursor.sees(*fences, offset=len(word)))
        if is_whole and re.fullmatch("|".join(scalars), word):
            emit(_CONSTANTS.get(word, word))
            yield from cursor.read(*fences)
            return
    yield from read_raw_string(cursor, emit, fences)


def read_raw_string(cursor: Cursor, emit: Emit, fences: list[str]) -> Reading[None]:
    emit('"')
    yield from cursor.stream(fences, lambda text: emit(_json(text)[1:-1]))
    emit('"')


def read_escaped(cursor: Cursor, emit: Emit, quote: str) -> Reading[None]:
    """Passes on the characters that a quoted string stands for. A guide allows \\u only for control characters."""
    while (yield from cursor.stream([quote, "\\"], emit)) != quote:
        if (letter := (yield from cursor.next())) == "u":
            digits = yield from cursor.span(string.hexdigits, most=4)
            cursor.advance(len(digits))
            emit(chr(int(digits, 16)) if len(digits) == 4 and digits.startswith("00") else "\ufffd")
        else:
            emit(_ESCAPES.get(letter, letter))


def read_custom_input(cursor: Cursor, emit: Emit) -> Reading[None]:
    """The text of the one string in a JSON object."""
    yield from cursor.read(":")
    yield from cursor.read('"')
    yield from read_escaped(cursor, emit, '"')


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
