"""What an engine refuses. Requests also come straight from routers, so nothing here trusts a front end's checks."""

import math
from collections.abc import Collection

from baton.request.commands import EngineInfo
from baton.request.errors import InvalidRequest
from baton.request.generation import Request

MAX_LOGPROBS = 20
_FLOAT32_MAX = 3e38


def check_tokens(tokens: list[int], info: EngineInfo) -> None:
    """A prompt, or the part of one whose KV is to move."""
    if len(tokens) > info.context:
        raise InvalidRequest(f"prompt has {len(tokens)} tokens, and {_context(info)}", param="prompt")
    _check_ids("prompt", tokens, info)


def check_request(request: Request, info: EngineInfo, sibling: Request | None = None) -> None:
    """What it shares with `sibling`, which has passed, is not checked again: a request may have a thousand choices."""
    if request.pooled != (info.task != "generate"):
        raise InvalidRequest(f"{info.model} is a model to {info.task}, so it cannot serve this request", param="model")
    if request.pooled and (request.max_tokens or request.prompt_logprobs or request.guide):
        raise InvalidRequest("a pooled request takes no max_tokens, logprobs or guide", param="pooled")
    _check_range("second_text", request.second_text, 0, len(request.prompt))
    prompt, sampling = len(request.prompt), request.sampling
    if not prompt:
        raise InvalidRequest("prompt must have at least one token", param="prompt")
    if not (sibling and sibling.prompt is request.prompt):
        check_tokens(request.prompt, info)
    _check_range("max_tokens", request.max_tokens, len(request.output), math.inf)
    if prompt + request.max_tokens > info.context:
        raise InvalidRequest(
            f"prompt has {prompt} tokens and max_tokens is {request.max_tokens}, "
            f"which makes {prompt + request.max_tokens}, and {_context(info)}",
            param="max_tokens",
        )
    _check_ids("output", request.output, info)
    _check_ids("stop_token_ids", request.stop_token_ids, info)
    _check_range("logprobs", request.logprobs or 0, 0, MAX_LOGPROBS)
    _check_range("choice", request.choice, 0, 2**31 - 1)
    _check_range("seed", sampling.seed, 0, 2**63 - 1)
    _check_range("temperature", sampling.temperature, 0, _FLOAT32_MAX)
    _check_range("top_k", sampling.top_k, 0, 2**31 - 1)
    _check_range("top_p", sampling.top_p, 0, 1)
    _check_range("min_p", sampling.min_p, 0, 1)
    _check_range("presence_penalty", sampling.presence_penalty, -2, 2)
    _check_range("frequency_penalty", sampling.frequency_penalty, -2, 2)
    _check_range("repetition_penalty", sampling.repetition_penalty, 1e-6, 1e6)
    if not (sibling and sibling.sampling.logit_bias is sampling.logit_bias):
        _check_ids("logit_bias", sampling.logit_bias, info)
        for bias in set(sampling.logit_bias.values()):
            _check_range("logit_bias", bias, -100, 100)


def _context(info: EngineInfo) -> str:
    return f"the {'KV pool' if info.context == info.kv_tokens else 'context'} holds at most {info.context}"


def _check_ids(name: str, ids: Collection[int], info: EngineInfo) -> None:
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < info.vocab_size:
            raise InvalidRequest(f"{name} has token id {token}; ids run from 0 to {info.vocab_size - 1}", param=name)


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # NaN fails too
        bound = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise InvalidRequest(f"{name} must be {bound}, not {value}", param=name)
