"""Logprobs in the shapes of the chat and the completions API."""

from collections.abc import Sequence

from baton.api.openai.replies import (
    ChatLogprobs,
    ChosenTokenScore,
    CompletionLogprobs,
    PromptScores,
    RankedScore,
    TokenScore,
)
from baton.frontend import Choice, Frontend
from baton.request.events import Logprob


class TokenNames:
    """A token's text. One that is no whole text is spelled as OpenAI spells it: `bytes:\\xf0\\x9f`."""

    def __init__(self, frontend: Frontend, as_ids: bool = False) -> None:
        self.bytes_of = frontend.tokenizer.token_bytes
        self._as_ids = as_ids

    def __call__(self, token_id: int) -> str:
        if self._as_ids:
            return f"token_id:{token_id}"
        data = self.bytes_of(token_id)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(names: TokenNames, token_ids: Sequence[int], logprobs: Sequence[Logprob], count: int) -> ChatLogprobs:
    content = []
    for token_id, logprob in zip(token_ids, logprobs, strict=True):
        top = [TokenScore(names(other), value, list(names.bytes_of(other))) for other, value in logprob.top[:count]]
        content.append(ChosenTokenScore(names(token_id), logprob.value, list(names.bytes_of(token_id)), top))
    return ChatLogprobs(content)


def completion_logprobs(
    names: TokenNames, token_ids: Sequence[int], logprobs: Sequence[Logprob | None], offsets: list[int], count: int
) -> CompletionLogprobs:
    """The chosen token is always among its alternatives."""
    result = CompletionLogprobs(text_offset=offsets)
    for token_id, logprob in zip(token_ids, logprobs, strict=True):
        top: dict[str, float] = {}
        for other, value in [*logprob.top[:count], (token_id, logprob.value)] if logprob else []:
            top.setdefault(names(other), value)  # of two tokens with one text, the likelier
        result.tokens.append(names(token_id))
        result.token_logprobs.append(logprob.value if logprob else None)
        result.top_logprobs.append(top or None)
    return result


def prompt_scores(names: TokenNames, choice: Choice, count: int) -> PromptScores:
    """vLLM's `prompt_logprobs`: at each position the prompt's own token, and then the `count` likeliest."""
    scores: PromptScores = [None]
    for token_id, logprob in zip(choice.prompt.token_ids[1:], choice.prompt_logprobs, strict=True):
        ranks = {other: rank for rank, (other, _) in enumerate(logprob.top, 1)}
        entries = [(token_id, logprob.value), *logprob.top[:count]]
        scores.append({other: RankedScore(value, ranks.get(other), names(other)) for other, value in entries})
    return scores
