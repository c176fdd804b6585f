"""RoPE frequencies from a config, in the spellings of transformers 4 (`rope_scaling`) and 5 (`rope_parameters`)."""

import math
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from baton.backends.ops import Floats, Rope
from baton.checkpoints.json_files import parse
from baton.models.builder import Builder
from baton.models.exact_math import log, power
from baton.models.settings import Count, Positive
from baton.request.errors import SetupError

_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_DIVISORS = "rope_freqs.weight"  # GGUF stores llama3 and proportional scaling as one divisor a frequency


class RopeConfig(Struct, kw_only=True):
    """A family overrides the defaults."""

    max_position_embeddings: Count = 2048
    original_max_position_embeddings: Count | None = None
    rope_theta: float | None = None
    partial_rotary_factor: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    def rope_settings(self) -> dict[str, Any]:
        return merged(
            {"rope_theta": self.rope_theta, "partial_rotary_factor": self.partial_rotary_factor},
            {"rope_theta": (self.rope_parameters or {}).get("rope_theta")},
            self.rope_scaling or self.rope_parameters,
            {"original_max_position_embeddings": self.original_max_position_embeddings},
        )


class _Parameters(Struct):
    original_max_position_embeddings: Count
    rope_type: str
    rope_theta: Annotated[float, Meta(gt=1, lt=1e30)] = 10000.0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    extra_gain: Positive = 1.0  # these two are GGUF's
    use_divisors: bool = True
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    short_factor: list[Positive] = []
    long_factor: list[Positive] = []


def merged(*sources: dict[str, Any] | None) -> dict[str, Any]:
    """Later ones win, but not with a null."""
    return {key: value for source in sources for key, value in (source or {}).items() if value is not None}


def load_rope(
    build: Builder, settings: dict[str, Any], head_size: int, positions: int, may_be_partial: bool = False
) -> tuple[Rope, int]:
    """The rotation, and the context that it reaches given the config's `positions`."""
    checkpoint, given = build.checkpoint, _parameters(build.checkpoint.name, settings, positions)
    kind, turned = given.rope_type, int(head_size * given.partial_rotary_factor)
    if turned != head_size and not may_be_partial and kind != "proportional":
        raise SetupError(f"{checkpoint.name}: a partial_rotary_factor other than 1 is not supported in this family")
    size = head_size if kind == "proportional" else turned
    if size % 2 or not size:
        raise SetupError(f"{checkpoint.name}: RoPE cannot turn {size} elements of a head in pairs")
    plain = np.array([power(given.rope_theta, -(index / size)) for index in range(0, size, 2)])
    plain[turned // 2 :] = 0
    if given.use_divisors and _DIVISORS in checkpoint:
        divisors = checkpoint.vector(_DIVISORS, size // 2)
        plain = np.where(divisors < 1e20, plain / divisors, 0)  # 1e30 stands for a pair that does not turn
    factor = given.factor or positions / given.original_max_position_embeddings
    gain = 1.0
    kept: NDArray[np.float64] | float = 1.0  # each frequency's share that is left unscaled
    if kind == "llama3":
        kept = _llama3_kept(given, plain)
    elif kind == "yarn":
        kept, gain = _yarn_kept(given, size), _yarn_gain(given, factor)
        positions = max(positions, int(factor * given.original_max_position_embeddings))
    elif kind == "longrope":
        plain, gain = plain / _long_divisors(build, given, size, positions), _long_gain(given, factor)
    elif kind == "linear" or (kind == "proportional" and given.factor):
        kept = 0.0
    return Rope((plain * (kept + (1 - kept) / factor)).astype(np.float32), gain * given.extra_gain), positions


def _parameters(model: str, settings: dict[str, Any], positions: int) -> _Parameters:
    if any(isinstance(value, dict) for value in settings.values()):
        raise SetupError(f"{model}: RoPE parameters that differ by layer type are not supported in this family")
    defaults = {"original_max_position_embeddings": positions, "rope_type": settings.get("type") or "default"}
    given = parse(merged(defaults, settings), _Parameters, f"the RoPE parameters of {model}")
    if given.rope_type not in _TYPES:
        raise SetupError(f"{model} has the unsupported RoPE type {given.rope_type!r}; known: {', '.join(_TYPES)}")
    if given.factor is None and given.rope_type in ("linear", "llama3"):
        raise SetupError(f"{model}: {given.rope_type} RoPE scaling needs a factor")
    return given


def _long_divisors(build: Builder, given: _Parameters, size: int, positions: int) -> Floats:
    """transformers chooses by a batch's longest sequence so far. Here no request's answer may depend on that."""
    is_long = (build.context or positions) > given.original_max_position_embeddings
    if (stored := f"rope_factors_{'long' if is_long else 'short'}.weight") in build.checkpoint:  # GGUF's
        return build.checkpoint.vector(stored, size // 2)
    if not len(given.short_factor) == len(given.long_factor) == size // 2:
        raise SetupError(f"longrope RoPE scaling needs a short_factor and a long_factor of {size // 2} numbers each")
    return np.array(given.long_factor if is_long else given.short_factor, np.float32)


def _long_gain(given: _Parameters, factor: float) -> float:
    original = max(given.original_max_position_embeddings, 2)
    return given.attention_factor or math.sqrt(1 + log(max(factor, 1)) / log(original))


def _llama3_kept(given: _Parameters, frequencies: NDArray[np.float64]) -> NDArray[np.float64]:
    low, high = given.low_freq_factor, given.high_freq_factor
    if low is None or high is None or high < low:
        raise SetupError("llama3 RoPE scaling needs a low_freq_factor and a high_freq_factor that is no smaller")
    rotations = frequencies * given.original_max_position_embeddings / (2 * math.pi)
    return _ramp(rotations, low, high)


def _yarn_kept(given: _Parameters, size: int) -> NDArray[np.float64]:
    def index_with(rotations: float) -> float:
        wavelength = given.original_max_position_embeddings / (2 * math.pi * rotations)
        return size / 2 * (log(wavelength) / log(given.rope_theta))

    first, last = index_with(given.beta_fast), index_with(given.beta_slow)
    if given.truncate:
        first, last = math.floor(first), math.ceil(last)
    return 1 - _ramp(np.arange(size // 2, dtype=np.float64), max(first, 0), min(last, size - 1))


def _yarn_gain(given: _Parameters, factor: float) -> float:
    if given.attention_factor:
        return given.attention_factor
    growth = 0.1 * log(max(factor, 1))
    if given.mscale and given.mscale_all_dim:
        return (1 + growth * given.mscale) / (1 + growth * given.mscale_all_dim)
    return 1 + growth


def _ramp(x: NDArray[np.float64], start: float, end: float) -> NDArray[np.float64]:
    return np.clip((x - start) / ((end - start) or 1e-3), 0, 1)
