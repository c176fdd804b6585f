"""RoPE frequencies from a config, in the spellings of transformers 4 (`rope_scaling`) and 5 (`rope_parameters`)."""

import math
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from baton.backends.ops import Rope
from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.json_files import parse
from baton.models.exact_math import log, power
from baton.models.settings import Count, Positive
from baton.request.errors import SetupError

_TYPES = ("default", "linear", "llama3", "yarn")
_DIVISORS = "rope_freqs.weight"  # GGUF stores llama3 scaling as one divisor a frequency


class _Spellings(Struct):
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None


class _Parameters(Struct):
    original_max_position_embeddings: Count
    rope_type: str
    rope_theta: Annotated[float, Meta(gt=1, lt=1e30)] = 10000.0
    partial_rotary_factor: float = 1.0
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    attention_factor: Positive | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    extra_gain: Positive = 1.0  # of a GGUF file, on top of any type's own


def load_rope(checkpoint: Checkpoint, head_size: int, positions: int) -> tuple[Rope, int]:
    """The rotation, and the context that it reaches given the config's `positions`."""
    given = _parameters(checkpoint, positions)
    plain = np.array([power(given.rope_theta, -(index / head_size)) for index in range(0, head_size, 2)])
    if _DIVISORS in checkpoint:
        plain = plain / checkpoint.vector(_DIVISORS, head_size // 2)
    factor = given.factor or positions / given.original_max_position_embeddings
    gain = 1.0
    kept: NDArray[np.float64] | float  # each frequency's share that is left unscaled
    if given.rope_type == "llama3":
        kept = _llama3_kept(given, plain)
    elif given.rope_type == "yarn":
        kept, gain = _yarn_kept(given, head_size), _yarn_gain(given, factor)
        positions = max(positions, int(factor * given.original_max_position_embeddings))
    else:
        kept = 0.0 if given.rope_type == "linear" else 1.0
    return Rope((plain * (kept + (1 - kept) / factor)).astype(np.float32), gain * given.extra_gain), positions


def _parameters(checkpoint: Checkpoint, positions: int) -> _Parameters:
    config, spellings = checkpoint.config, checkpoint.settings(_Spellings)
    inner = spellings.rope_scaling or spellings.rope_parameters or {}
    if any(isinstance(value, dict) for value in inner.values()):
        raise SetupError(f"{checkpoint.name}: RoPE parameters that differ by layer type are not supported")
    merged: dict[str, Any] = {"original_max_position_embeddings": positions, "rope_type": "default"}
    for source in (  # later ones win
        {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")},
        {"rope_theta": (spellings.rope_parameters or {}).get("rope_theta"), "rope_type": inner.get("type")},
        inner,
        {"original_max_position_embeddings": config.get("original_max_position_embeddings")},
    ):
        merged |= {key: value for key, value in source.items() if value is not None}
    given = parse(merged, _Parameters, f"the RoPE parameters of {checkpoint.name}")
    if given.rope_type not in _TYPES:
        raise SetupError(
            f"{checkpoint.name} has the unsupported RoPE type {given.rope_type!r}; known: {', '.join(_TYPES)}"
        )
    if given.partial_rotary_factor != 1:
        raise SetupError(f"{checkpoint.name}: a partial_rotary_factor other than 1 is not supported")
    if given.factor is None and given.rope_type in ("linear", "llama3"):
        raise SetupError(f"{checkpoint.name}: {given.rope_type} RoPE scaling needs a factor")
    return given


def _llama3_kept(given: _Parameters, frequencies: NDArray[np.float64]) -> NDArray[np.float64]:
    low, high = given.low_freq_factor, given.high_freq_factor
    if low is None or high is None or high < low:
        raise SetupError("llama3 RoPE scaling needs a low_freq_factor and a high_freq_factor that is no smaller")
    rotations = frequencies * given.original_max_position_embeddings / (2 * math.pi)
    return _ramp(rotations, low, high)


def _yarn_kept(given: _Parameters, head_size: int) -> NDArray[np.float64]:
    def index_with(rotations: float) -> float:
        wavelength = given.original_max_position_embeddings / (2 * math.pi * rotations)
        return head_size / 2 * (log(wavelength) / log(given.rope_theta))

    first, last = index_with(given.beta_fast), index_with(given.beta_slow)
    if given.truncate:
        first, last = math.floor(first), math.ceil(last)
    return 1 - _ramp(np.arange(head_size // 2, dtype=np.float64), max(first, 0), min(last, head_size - 1))


def _yarn_gain(given: _Parameters, factor: float) -> float:
    if given.attention_factor:
        return given.attention_factor
    growth = 0.1 * log(max(factor, 1))
    if given.mscale and given.mscale_all_dim:
        return (1 + growth * given.mscale) / (1 + growth * given.mscale_all_dim)
    return 1 + growth


def _ramp(x: NDArray[np.float64], start: float, end: float) -> NDArray[np.float64]:
    return np.clip((x - start) / ((end - start) or 1e-3), 0, 1)
