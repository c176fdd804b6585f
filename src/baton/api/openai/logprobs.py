"""Logprobs in the shapes of the chat and the completions API."""

from collections.abc import Sequence

from baton.api.openai.replies import ChatLogprobs, ChosenTokenScore, CompletionLogprobs, TokenScore
from baton.frontend import Frontend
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


def chat_logprobs(names: TokenNames, token_ids: Sequence[int], logprobs: Sequence[Logprob]) -> ChatLogprobs:
    content = []
    for token_id, logprob in zip(token_ids, logprobs, strict=True):
        top = [TokenScore(names(other), value, list(names.bytes_of(other))) for other, value in logprob.top]
        content.append(ChosenTokenScore(names(token_id), logprob.value, list(names.bytes_of(token_id)), top))
    return ChatLogprobs(content)


def completion_logprobs(
    names: TokenNames, token_ids: Sequence[int], logprobs: Sequence[Logprob | None], offsets: list[int]
) -> CompletionLogprobs:
    """The chosen token is always among its alternatives."""
    result = CompletionLogprobs(text_offset=offsets)
    for token_id, logprob in zip(token_ids, logprobs, strict=True):
        top: dict[str, float] = {}
        for other, value in [*logprob.top, (token_id, logprob.value)] if logprob else []:
            top.setdefault(names(other), value)  # of two tokens with one text, the likelier
        result.tokens.append(names(token_id))
        result.token_logprobs.append(logprob.value if logprob else None)
        result.top_logprobs.append(top or None)
    return result
