"""Fields that change the answer on other servers and that Baton lacks. To ignore one would be to answer wrongly."""

from collections.abc import Mapping
from typing import Any

from baton.request.errors import InvalidRequest

_TEXT_ONLY = "This server takes and gives text only."
_WHITESPACE = "Whitespace in JSON is always bounded."

# For each field, what to do instead. A value that is false, zero or empty asks for nothing.
_ADVICE = {
    "audio": _TEXT_ONLY,
    "prompt_embeds": _TEXT_ONLY,
    "web_search_options": "Offer a search function in `tools`.",
    "functions": "Use `tools`.",
    "suffix": "Write the model's fill-in-the-middle tokens in `prompt`.",
    "use_beam_search": "Use `n` with `logprobs`.",
    "bad_words": "Use `logit_bias`.",
    "allowed_token_ids": "Use `logit_bias` or `structured_outputs`.",
    "logits_processors": "Use `logit_bias` or `structured_outputs`.",
    "truncate_prompt_tokens": "Cut the ids from /tokenize, and send them as `prompt`.",
    "chat_template": "Render it yourself, and send the text to /v1/completions.",
    "mirostat": "Use `top_p` or `min_p`.",
    "structural_tag": "Use `tools` or `structured_outputs.grammar`.",
    "guided_whitespace_pattern": _WHITESPACE,
}
_STRUCTURED_ADVICE = {
    "structural_tag": _ADVICE["structural_tag"],
    "whitespace_pattern": _WHITESPACE,
    "disable_any_whitespace": _WHITESPACE,
    "disable_additional_properties": "Set `additionalProperties` in the schema.",
}


def refuse_unsupported(body: Mapping[str, Any]) -> None:
    """`body` is plain JSON whose known fields have the right types."""
    for field in body.keys() & _ADVICE.keys():
        if body[field]:
            raise unsupported(field, _ADVICE[field])
    for field, value in (body.get("structured_outputs") or {}).items():
        if value and field in _STRUCTURED_ADVICE:
            raise unsupported(f"structured_outputs.{field}", _STRUCTURED_ADVICE[field])
    if body.get("modalities") not in (None, [], ["text"]):
        raise unsupported("modalities", _TEXT_ONLY)
    if body.get("best_of") not in (None, 1, body.get("n")):
        raise unsupported("best_of", "Use `n` with `logprobs`.")
    if body.get("min_tokens") and not body.get("ignore_eos"):  # load tools send both, and then it asks nothing more
        raise unsupported("min_tokens", "Use `ignore_eos` with `max_tokens`.")


def unsupported(field: str, advice: str) -> InvalidRequest:
    return InvalidRequest(f"`{field}` is not supported. {advice}", field)
