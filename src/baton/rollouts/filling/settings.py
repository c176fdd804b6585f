"""How a prompt is sampled: the run's settings, under those of its own line."""

import hashlib
from typing import Any, NamedTuple, Self

import msgspec

from baton.frontend import Conversation, Frontend, GuidedOptions, Options, Prompt
from baton.request.errors import InvalidRequest

_CHAT_KEYS = {name: name for name in ("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort")}
_CHAT_KEYS |= {"chat_template_kwargs": "template_kwargs", "continue_final_message": "continue_final_message"}
_SHORT_GUIDE_KEYS = {"regex": "guided_regex", "choice": "guided_choice"}  # as `baton.LLM` spells them
_GUIDED_KEYS = set(GuidedOptions.__struct_fields__) - set(Options.__struct_fields__)
_NO_EFFECT = {"cache_salt", "priority", "user"}  # on the samples

# A group has one size and a column of logprobs one meaning, so those are the run's alone.
LINE_KEYS = frozenset({*GuidedOptions.__struct_fields__, *_CHAT_KEYS} - {"n", "processed_logprobs"} - _NO_EFFECT)


class SampleSettings(NamedTuple):
    options: Options
    chat: dict[str, Any]  # fields of a `Conversation`

    @classmethod
    def of_run(cls, given: dict[str, Any]) -> Self:
        given = {_SHORT_GUIDE_KEYS.get(key, key): value for key, value in given.items() if value is not None}
        if hasattr(given.get("json_schema"), "model_json_schema"):  # a pydantic model
            given["json_schema"] = given["json_schema"].model_json_schema()
        shared = {key: given.pop(key) for key in list(given) if key in _GUIDED_KEYS or key in _CHAT_KEYS}
        return cls(Options.of(**given), {}).under(shared)

    def under(self, own: dict[str, Any]) -> Self:
        """Raises `InvalidRequest`."""
        if not own:
            return self
        chat = self.chat | {_CHAT_KEYS[key]: value for key, value in own.items() if key in _CHAT_KEYS}
        try:
            parsed = msgspec.convert(own, GuidedOptions, strict=False, str_keys="logit_bias" in own and _is_json(own))
            msgspec.convert({"messages": [], **chat}, Conversation)
            canonical_json(own)
        except (msgspec.ValidationError, TypeError) as error:
            raise InvalidRequest(f"bad settings: {error}") from None
        named, options = {key.replace("_completion", "") for key in own}, parsed.options()
        changes = {key: getattr(options, key) for key in Options.__struct_fields__ if key in named}
        if "response_format" in own or parsed.guide():
            changes["guide"] = parsed.guide()
        options = msgspec.structs.replace(self.options, **changes)
        options.check()
        return type(self)(options, chat)

    async def prompt(self, frontend: Frontend, text: str | list[int] | None, messages: Any) -> Prompt:
        if text is not None:
            return await frontend.text_prompt(text)
        chat = {"add_generation_prompt": not self.chat.get("continue_final_message"), **self.chat}
        return await frontend.chat_prompt(Conversation(messages=messages, guide=self.options.guide, **chat))

    def summary(self) -> dict[str, str]:
        """What decides the samples and is not at its default, as short texts. Partitions store it."""
        plain, defaults = Options(temperature=1.0, top_p=1.0, top_k=0, min_p=0.0), Options()
        values = msgspec.structs.asdict(self.options) | {"stop": self.options.stops}
        chosen = {
            key: value
            for key, value in values.items()
            if key not in {"n", "seed", "logprobs", *_NO_EFFECT}
            and value not in (getattr(plain, key), getattr(defaults, key))
        }
        return {key: _shortened(canonical_json(value)) for key, value in (chosen | self.chat).items()}


def canonical_json(value: Any) -> bytes:
    return msgspec.json.encode(msgspec.to_builtins(value, str_keys=True), order="sorted")


def _is_json(own: dict[str, Any]) -> bool:
    """Python callers key `logit_bias` by integers, and files by strings."""
    return isinstance(own["logit_bias"], dict) and all(isinstance(key, str) for key in own["logit_bias"])


def _shortened(text: bytes) -> str:
    return text.decode() if len(text) <= 40 else f"#{hashlib.blake2b(text, digest_size=8).hexdigest()}"
