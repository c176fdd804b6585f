"""A generation as plain data. Equal requests give equal answers on engines with one fingerprint."""

from typing import Literal

from msgspec import Struct


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Applied in this order: penalties, bias, the guide's mask, temperature, top_k, top_p, min_p."""

    seed: int = 0  # in [0, 2**63); a request that names none is given one on arrival
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # on generated ids
    frequency_penalty: float = 0.0  # on generated ids
    repetition_penalty: float = 1.0  # on prompt and generated ids
    logit_bias: dict[int, float] = {}


class GuideSource(Struct, frozen=True):
    """What a guide is compiled from. Its state is this plus the ids generated so far."""

    kind: Literal["json_schema", "regex", "grammar", "choice", "arguments"]
    text: str  # JSON for `json_schema` and `choice`, and for a tool's `arguments` (text/tools/notation.py)
    parts: tuple["GuideSource", ...] = ()  # a grammar refers to these as @part0, @part1...
    prefix: tuple[int, ...] = ()  # ids at the end of the prompt that the guide has already seen: a continued message


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One choice of one prompt. To continue it anywhere, put the ids received so far in `output`."""

    id: str
    prompt: list[int]
    max_tokens: int  # counts `output`; 0 only scores the prompt
    output: list[int] = []
    model: str = ""
    choice: int = 0
    sampling: Sampling = Sampling()
    guide: GuideSource | None = None
    stop_token_ids: list[int] = []  # besides the model's own
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives go with each token's logprob
    prompt_logprobs: bool = False  # with `logprobs` alternatives
    processed_logprobs: bool = False  # of generated tokens: after penalties, the mask, temperature and filters
    adapter: str = ""  # the name of one of `model`'s adapters
    pooled: bool = False  # wants the prompt's vector, in `Started`; `max_tokens` is 0
    second_text: int = 0  # where a pair's second text begins in `prompt`, for encoders that tell them apart
    # These change no answer.
    cache_salt: str = ""  # only requests with the same salt share cached prefixes
    priority: int = 0  # lower goes first
    client: str = ""  # the name of its API key; each step is shared fairly between clients
    user: str = ""  # the request's `user` field, for strategies
