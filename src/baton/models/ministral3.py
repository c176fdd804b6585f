"""Ministral 3: Mistral whose queries grow with their position, once that is past the length it was first trained on."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import Struct

from baton.backends.ops import Attend, Floats, Operation, ScaleByPosition
from baton.checkpoints.json_files import parse
from baton.models.exact_math import log
from baton.models.mistral import Mistral, MistralConfig
from baton.models.settings import Count, Positive

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_MOST_PERIODS = 1 << 14


class Ministral3Config(MistralConfig, kw_only=True):
    head_dim: Count | None = 128
    max_position_embeddings: Count = 262144
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None

    def rope_settings(self) -> dict[str, Any]:
        return super().rope_settings() if self.rope_parameters or self.rope_scaling else _YARN


class _Growth(Struct):
    llama_4_scaling_beta: float = 0.0
    original_max_position_embeddings: Count | None = None


class Ministral3(Mistral):
    settings = Ministral3Config

    def attend(self, qkv: Operation, layer: int, name: str) -> Attend:
        plain = super().attend(qkv, layer, name)  # its RoPE settles the context
        return replace(plain, x=ScaleByPosition(qkv, *self._growth, plain.width))

    @cached_property
    def _growth(self) -> tuple[Floats, int]:
        """The queries' factor in each period, and the positions in a period."""
        given = parse(self.config.rope_settings(), _Growth, f"the RoPE parameters of {self.build.checkpoint.name}")
        period = given.original_max_position_embeddings or self.context
        if (periods := -(-self.context // period)) > _MOST_PERIODS:
            raise self.refusal(f"its context is over {_MOST_PERIODS} times its original_max_position_embeddings")
        return np.array([1 + given.llama_4_scaling_beta * log(1 + each) for each in range(periods)], np.float32), period
