"""A response and its events."""

import bisect
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any

from baton.api.dialect import Block, BlockWriter, json_object, weights_of
from baton.api.endpoint import Call
from baton.api.openai.logprobs import TokenNames, chat_logprobs
from baton.api.openai.replies import ChosenTokenScore
from baton.api.openai.responses.conversation import ClientTool, Item, ResponsesBody
from baton.api.openai.responses.store import item_id
from baton.api.responses import error_reply, named_event
from baton.frontend import Choice, Frontend, Run
from baton.request.errors import BatonError

# For each type of item: the prefix of its id, the stem of its events, and the field that they fill.
_SPELLINGS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", ""),
}
_UNSET_TOOL_FIELDS = dict.fromkeys(("description", "parameters", "strict"))


class ResponseWriter(BlockWriter):
    """`keep` stores a finished response, and says whether it could."""

    def __init__(
        self,
        call: Call,
        frontend: Frontend,
        run: Run,
        tools: dict[str, ClientTool],
        keep: Callable[[dict[str, Any]], Awaitable[bool]],
    ) -> None:
        super().__init__(call, run)
        self._body: ResponsesBody = call.body
        self._tools, self._keep = tools, keep
        self._id = f"resp_{secrets.token_hex(16)}"
        self._created = int(time.time())
        self._numbers = itertools.count()
        self._scorer = _Scorer(frontend, self.choice, self._body.top_logprobs) if self._body.wants_logprobs else None
        self._scores: dict[int, list[ChosenTokenScore]] = {}  # by block
        self._output: list[Item] = []  # the items that are done

    def began(self) -> bytes:
        return self._event("created", response=self._response("in_progress")) + self.ping()

    def ping(self) -> bytes:
        """Codex counts events, not comments, as signs of life."""
        return self._event("in_progress", response=self._response("in_progress") | {"output": []})

    def opened(self, block: Block) -> bytes:
        data = self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        return data if block.call else data + self._about(block, "content_part.added", part=self._part(block))

    def grew(self, block: Block, text: str) -> bytes:
        fields: dict[str, Any] = {"delta": text}
        if block.kind == "text":
            fields["logprobs"] = self._scorer.scores_of(text) if self._scorer else []
            self._scores.setdefault(block.index, []).extend(fields["logprobs"])
        _, stem, _ = _SPELLINGS[self._type(block)]
        return self._about(block, f"{stem}.delta", **fields) if stem else b""

    def closed(self, block: Block) -> bytes:
        cut = block is self.blocks[-1] and self.choice.finish_reason == "length"
        self._output.append(item := self._item(block, "incomplete" if cut else "completed"))
        _, stem, key = _SPELLINGS[item["type"]]
        fields: dict[str, Any] = {key: block.text}
        if block.kind == "text":
            fields["logprobs"] = self._scores.get(block.index, [])
        elif item["type"] == "function_call":
            fields["name"] = item["name"]
        data = self._about(block, f"{stem}.done", **fields) if stem else b""
        if not block.call:
            data += self._about(block, "content_part.done", part=self._part(block))
        return data + self._event("output_item.done", output_index=block.index, item=item)

    def ended(self, whole: dict[str, Any]) -> bytes:
        return self._event(whole["status"], response=whole)

    def failed(self, error: BatonError) -> bytes:
        """OpenAI's SDK raises at the first of the two events, and Codex reads the second."""
        detail = error_reply(error).error
        event = {"type": "error", "sequence_number": next(self._numbers), "error": detail}
        event |= {"code": detail.code, "message": detail.message, "param": detail.param}
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        response = self._response("failed") | {"error": {"code": code, "message": error.message}, "store": False}
        return named_event("error", event) + self._event("failed", response=response)

    async def whole(self) -> dict[str, Any]:
        run, cut = self.run, self.choice.finish_reason == "length"
        response = self._response("incomplete" if cut else "completed")
        response["completed_at"] = None if cut else int(time.time())
        response["incomplete_details"] = {"reason": "max_output_tokens"} if cut else None
        response["usage"] = {
            "input_tokens": run.prompt_tokens,
            "input_tokens_details": {"cached_tokens": run.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": run.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.choice.reasoning_tokens},
            "total_tokens": run.prompt_tokens + run.completion_tokens,
        }
        response["store"] = self._body.store and await self._keep(response)
        return response

    def _response(self, status: str) -> dict[str, Any]:
        body, sampling = self._body, self.run.requests[0].sampling
        text = self.call.json.get("text") or {}
        repeated = ("instructions", "previous_response_id", "store", "max_output_tokens", "tool_choice", "metadata")
        repeated_too = ("parallel_tool_calls", "reasoning", "top_logprobs", "prompt_cache_key", "safety_identifier")
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self.run.model,
            "output": self._output,
            **dict.fromkeys(("completed_at", "incomplete_details", "error", "usage", "max_tool_calls")),
            **{name: getattr(body, name) for name in (*repeated, *repeated_too)},
            **{
                name: getattr(sampling, name)
                for name in ("temperature", "top_p", "presence_penalty", "frequency_penalty")
            },
            "tools": [_UNSET_TOOL_FIELDS | tool if tool["type"] == "function" else tool for tool in body.tools],
            "text": text | {"format": text.get("format") or {"type": "text"}},
            "truncation": "disabled",
            "background": False,
            "service_tier": "default",
            "system_fingerprint": self.choice.fingerprint,
            **weights_of(self.run.weight_versions),
        }

    def _type(self, block: Block) -> str:
        if block.call is None:
            return "message" if block.kind == "text" else "reasoning"
        if self._tools[block.call.name].is_search:
            return "tool_search_call"
        return "custom_tool_call" if block.call.custom else "function_call"

    def _item(self, block: Block, status: str) -> Item:
        kind = self._type(block)
        item: Item = {"type": kind, "id": self._item_id(block), "status": status}
        if block.call is None:
            item["content"] = [] if status == "in_progress" else [self._part(block)]
            return item | {"role": "assistant"} if kind == "message" else item | {"summary": []}
        item["call_id"] = block.call.id
        if kind == "tool_search_call":
            return item | {"execution": "client", "arguments": json_object(block.text)}
        tool = self._tools[block.call.name]
        namespace = {"namespace": tool.namespace} if tool.namespace else {}
        return item | {"name": tool.name, **namespace, _SPELLINGS[kind][2]: block.text}

    def _item_id(self, block: Block) -> str:
        return item_id(_SPELLINGS[self._type(block)][0], self._id, block.index)

    def _part(self, block: Block) -> dict[str, Any]:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        scores = self._scores.get(block.index, [])
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": scores}

    def _about(self, block: Block, kind: str, **fields: Any) -> bytes:
        place = {} if block.call else {"content_index": 0}
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **place, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        if not self._body.stream:
            return b""
        name = f"response.{kind}"
        return named_event(name, {"type": name, "sequence_number": next(self._numbers), **fields})


class _Scorer:
    """Finds the tokens that spell each piece of the text. Reasoning, calls and the end token are not among them."""

    def __init__(self, frontend: Frontend, choice: Choice, alternatives: int) -> None:
        self._names, self._hidden = TokenNames(frontend), frontend.tokenizer.special_ids
        self._choice, self._alternatives = choice, alternatives
        self._spelled = bytearray()
        self._starts = [0]  # of each token in `_spelled`, and then its end
        self._cursor = self._given = 0  # bytes and tokens that are behind us

    def scores_of(self, text: str) -> list[ChosenTokenScore]:
        choice, data = self._choice, text.encode()
        for token_id in choice.token_ids[len(self._starts) - 1 :]:
            self._spelled += b"" if token_id in self._hidden else self._names.bytes_of(token_id)
            self._starts.append(len(self._spelled))
        begin = self._spelled.find(data, max(self._cursor, self._starts[choice.reasoning_tokens]))
        if begin < 0:  # bytes that are no text were replaced
            begin, data = self._cursor, b""
        self._cursor = begin + len(data) if data else len(self._spelled)
        first = max(self._given, bisect.bisect_right(self._starts, begin) - 1)
        self._given = max(first, bisect.bisect_left(self._starts, self._cursor))
        token_ids, logprobs = choice.token_ids[first : self._given], choice.logprobs[first : self._given]
        return chat_logprobs(self._names, token_ids, logprobs, self._alternatives).content
