"""Decides how one reply is guided and read."""

import re
from dataclasses import dataclass

from msgspec.structs import replace

from baton.request.generation import GuideSource
from baton.text.tokenizer import Tokenizer
from baton.text.tools.formats import GENERIC, CallFormat
from baton.text.tools.formats.base import Wanted
from baton.text.tools.grammar import ReplyGrammar
from baton.text.tools.habits import Habits
from baton.text.tools.parser import ReplyParser, ReplyShape
from baton.text.tools.thoughts import THINK_TAGS, Thinking
from baton.text.tools.use import ToolUse


@dataclass(frozen=True)
class ReplyPlan:
    guide: GuideSource | None
    visible_ids: frozenset[int]  # special tokens whose names the parser must be fed; all others are left out
    shape: ReplyShape
    spelling: CallFormat

    def parser(self) -> ReplyParser:
        return ReplyParser(self.shape, self.spelling.read)


def plan_reply(
    tokenizer: Tokenizer,
    habits: Habits,
    thinking: Thinking,
    use: ToolUse | None,
    answer: GuideSource | None,
    written: str | None = None,
) -> ReplyPlan:
    """`answer` guides the content, as `response_format` asks. `written` is a continued message so far."""
    spelling, grammar = habits.calls or GENERIC, ReplyGrammar(tokenizer)
    wanted = Wanted(answer)
    if use is not None:
        offered = [tool["function"]["name"] for tool in use.shown] if habits.calls else ()
        wanted = Wanted(answer, use.mode == "required", use.parallel, offered)
    tools = use.tools if use and use.mode != "none" else {}
    guided = bool(tools or answer or wanted.offered or thinking == "forbidden")
    if not guided and thinking == "never" and written is None:
        thinking = "maybe"  # nothing stops the model, so its reasoning is set apart if it does come
    shape = ReplyShape(habits.thought or THINK_TAGS, thinking, tools, not (answer or wanted.must_call), written)

    guide = None
    if answer and not tools and not spelling.structure and thinking in ("never", "forbidden"):
        guide = answer
    elif guided:
        guide = grammar.source(spelling.reply(grammar, shape, wanted))
    if guide and written and thinking != "begun":
        guide = replace(guide, prefix=_token_ids(written, grammar.tokens, tokenizer))
    markers = [*shape.thought.opening_pieces, *shape.thought.closing_pieces, *spelling.structure, *grammar.tokens]
    return ReplyPlan(guide, tokenizer.special_ids & set(map(tokenizer.added_tokens.get, markers)), shape, spelling)


def _token_ids(text: str, markers: dict[str, int], tokenizer: Tokenizer) -> tuple[int, ...]:
    """As a guide sees it: a marker is one token, and the name of any other special token is text."""
    pieces = re.split(f"({'|'.join(map(re.escape, markers))})", text) if markers else [text]
    ids = ([markers[piece]] if piece in markers else tokenizer.encode_fragment(piece) for piece in pieces if piece)
    return tuple(token_id for some in ids for token_id in some)
