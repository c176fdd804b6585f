"""A reply, its events and errors, in Anthropic's shapes."""

import secrets
from typing import Any

from baton.api.dialect import Block, BlockWriter, json_object, weights_of
from baton.api.endpoint import Call
from baton.api.responses import named_event
from baton.frontend import Run
from baton.frontend.frontend import ContextExceeded
from baton.request.errors import BatonError

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "dW5zaWduZWQ="  # "unsigned": clients leave a thought without a signature out of the next turn


def error_shape(error: BatonError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = error.message
    if isinstance(error, ContextExceeded):  # these words make Claude Code shorten its history
        counts = ": {} tokens > {} maximum".format(*error.excess) if error.excess else ""
        message = f"prompt is too long{counts}. {message}"
    return {"type": "error", "error": {"type": kind, "message": message}}


class MessageWriter(BlockWriter):
    def __init__(self, call: Call, run: Run) -> None:
        super().__init__(call, run)
        self._id = f"msg_{secrets.token_hex(12)}"
        call.headers["request-id"] = call.id

    def began(self) -> bytes:
        return _event("message_start", message=self._message([], finished=False))

    def ping(self) -> bytes:
        return _event("ping")

    def opened(self, block: Block) -> bytes:
        return _event("content_block_start", index=block.index, content_block=_content(block))

    def grew(self, block: Block, text: str) -> bytes:
        kind, key = _DELTAS[block.kind]
        return _event("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def closed(self, block: Block) -> bytes:
        signature = {"type": "signature_delta", "signature": _SIGNATURE}
        signed = _event("content_block_delta", index=block.index, delta=signature) if block.kind == "reasoning" else b""
        return signed + _event("content_block_stop", index=block.index)

    def ended(self, whole: dict[str, Any]) -> bytes:
        delta = {key: whole[key] for key in ("stop_reason", "stop_sequence", "stop_details", "container")}
        weights = weights_of(self.run.weight_versions)
        return _event("message_delta", delta=delta, usage=whole["usage"], **weights) + _event("message_stop")

    def failed(self, error: BatonError) -> bytes:
        return named_event("error", error_shape(error))

    async def whole(self) -> dict[str, Any]:
        return self._message(list(map(_content, self.blocks)), finished=True)

    def _message(self, content: list[dict[str, Any]], finished: bool) -> dict[str, Any]:
        choice = self.choice
        reason = _STOP_REASONS[choice.finish_reason] if finished and choice.finish_reason else None
        stop_string = choice.stop_string if reason == "end_turn" else None
        usage = {
            "input_tokens": self.run.prompt_tokens - self.run.cached_tokens,  # clients add the next two to it
            "cache_read_input_tokens": self.run.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(choice.token_ids) if finished else 0,
            "output_tokens_details": {"thinking_tokens": choice.reasoning_tokens if finished else 0},
        }
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.run.model,
            "content": content,
            "stop_reason": "stop_sequence" if stop_string else reason,
            "stop_sequence": stop_string,
            "stop_details": None,
            "container": None,
            "usage": usage | dict.fromkeys(("cache_creation", "inference_geo", "server_tool_use", "service_tier")),
            **weights_of(self.run.weight_versions),
        }


def _content(block: Block) -> dict[str, Any]:
    """As far as it has come."""
    if block.call:
        call = {
            "id": block.call.id,
            "name": block.call.name,
            "input": json_object(block.text),
            "caller": {"type": "direct"},
        }
        return {"type": "tool_use", **call}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.pieces else ""}
    return {"type": "text", "text": block.text, "citations": None}


def _event(kind: str, **fields: Any) -> bytes:
    return named_event(kind, {"type": kind, **fields})
