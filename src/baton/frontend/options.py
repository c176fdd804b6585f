"""What a caller can set of a generation, and the range of each setting."""

import contextlib
import secrets
from collections.abc import Mapping
from typing import Any, Self

import msgspec

from baton.request.errors import InvalidRequest, SetupError
from baton.request.generation import GuideSource, Sampling

MAX_TOKENS = 2**31 - 1
MAX_N = 128
MAX_CHOICES = 1024  # prompts times n
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_STOP_TOKEN_IDS = 256
MAX_TOP_LOGPROBS = 20
REST_OF_CONTEXT = -1  # as `max_tokens`, in llama.cpp's spelling

_GREEDY_BELOW = 1e-5  # a smaller temperature overflows float32 logits
_RANGES: dict[str, tuple[float, float]] = {
    "max_tokens": (REST_OF_CONTEXT, MAX_TOKENS),
    "n": (1, MAX_N),
    "seed": (-(2**63), 2**64 - 1),
    "temperature": (0, 2),
    "top_k": (-1, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "logprobs": (0, MAX_TOP_LOGPROBS),
    "priority": (-(2**31), 2**31 - 1),
}
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_MAY_HAVE_DEFAULTS = ("max_tokens", *_SAMPLING)


class CommonOptions(msgspec.Struct, kw_only=True):
    """The settings that Python callers and HTTP bodies spell alike. Null takes the default."""

    max_tokens: int | None = None
    n: int = 1
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = {}
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    processed_logprobs: bool = False  # after penalties, the guide, temperature and filters
    cache_salt: str = ""
    priority: int = 0  # lower goes first
    user: str | int | None = None


class Options(CommonOptions, kw_only=True, forbid_unknown_fields=True):
    logprobs: int | None = None  # how many alternatives go with each token's logprob
    prompt_logprobs: bool = False
    guide: GuideSource | None = None  # for prompts that do not bring their own

    @classmethod
    def of(cls, **settings: Any) -> Self:
        """Raises `InvalidRequest` for an unknown name, a wrong type or a value out of range."""
        try:
            options = msgspec.convert({name: value for name, value in settings.items() if value is not None}, cls)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"Bad generation settings: {error}.") from None
        options.check()
        return options

    @property
    def stops(self) -> list[str]:
        """Clients send an empty string to mean none."""
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]

    def check(self) -> None:
        for name, (low, high) in _RANGES.items():
            check_range(name, getattr(self, name), low, high)
        for bias in self.logit_bias.values():
            check_range("logit_bias", bias, -100, 100)
        check_count("stop", len(self.stops), MAX_STOPS, "strings")
        check_count("stop", max(map(len, self.stops), default=0), MAX_STOP_LENGTH, "characters in one string")
        check_count("stop_token_ids", len(self.stop_token_ids), MAX_STOP_TOKEN_IDS, "ids")

    @property
    def seeded(self) -> bool:
        return self.seed not in (None, -1)

    def sampling(self, *defaults: "Options") -> Sampling:
        """Later defaults win. Draws a seed if there is none. As in vLLM, -1 means no seed and no `top_k`."""
        values = [(name, getattr(source, name)) for source in (*defaults, self) for name in _SAMPLING]
        given = {name: value for name, value in values if value is not None}
        if given.get("temperature", 1) < _GREEDY_BELOW or given.get("top_p") == 0:
            given |= {"temperature": 0.0, "top_p": 1.0}
        given["top_k"] = max(given.get("top_k", 0), 0)
        seed = secrets.randbits(63) if self.seed is None or self.seed == -1 else self.seed % 2**63
        return Sampling(seed=seed, logit_bias=self.logit_bias, **given)


def parse_defaults(text: str | None) -> Options:
    """Read the server-wide defaults, given as a JSON object."""
    try:
        settings = msgspec.json.decode(text or "{}", type=dict[str, Any])
        if unknown := sorted(settings.keys() - set(_MAY_HAVE_DEFAULTS)):
            raise InvalidRequest(f"`{unknown[0]}` is not one of {', '.join(_MAY_HAVE_DEFAULTS)}.")
        return Options.of(**settings)
    except (msgspec.DecodeError, InvalidRequest) as error:
        raise SetupError(f"""--sampling-defaults takes a JSON object like '{{"top_p": 0.9}}': {error}""") from None


def defaults_of_model(files: Mapping[str, str]) -> Options:
    """The sampling settings in a model's generation_config.json. One that is out of range is passed over."""
    config, settings = msgspec.json.decode(files.get("generation_config.json", "{}")), {}
    for name in _SAMPLING:
        with contextlib.suppress(InvalidRequest):
            settings[name] = getattr(Options.of(**{name: config.get(name)}), name)
    return Options(**settings)


def describe_defaults(sources: Mapping[str, Options]) -> str:
    """Each setting that applies, and where it comes from. Later sources win."""
    applied = {
        name: f"{name}={value} ({source})"
        for source, options in sources.items()
        for name in _MAY_HAVE_DEFAULTS
        if (value := getattr(options, name)) is not None
    }
    return ", ".join(applied.values())


def check_range(name: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        raise InvalidRequest(f"`{name}` must be from {low} to {high}, not {str(value)[:40]}.", name)


def check_count(name: str, count: int, limit: int, things: str) -> None:
    if count > limit:
        raise InvalidRequest(f"`{name}` has {count} {things}, and the limit is {limit}.", name)
