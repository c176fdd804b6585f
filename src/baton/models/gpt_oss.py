"""gpt-oss: attention with sinks, a window in every other layer, and biased experts with a clamped SwiGLU."""

from dataclasses import replace
from typing import Any

import numpy as np

from baton.backends.ops import Attend, Experts, Floats, Operation, Route
from baton.checkpoints.weights import Weight
from baton.models.experts import router
from baton.models.llama import Decoder, DecoderConfig
from baton.models.settings import Count, Positive, WindowTypes, layer_type

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(DecoderConfig, kw_only=True):
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    max_position_embeddings: Count = 131072
    rope_theta: float | None = 150000.0
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    sliding_window: Count | None = 128
    layer_types: WindowTypes | None = None
    num_local_experts: Count = 128
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    def rope_settings(self) -> dict[str, Any]:
        return super().rope_settings() | (_YARN if self.rope_parameters is None and not self.rope_scaling else {})


class GptOss(Decoder):
    settings = GptOssConfig
    config: GptOssConfig

    def attend(self, qkv: Operation, layer: int, name: str) -> Attend:
        sinks = self.build.checkpoint.vector(f"{name}.sinks", self.heads)
        return replace(super().attend(qkv, layer, name), sinks=sinks)

    def window_of(self, layer: int) -> int | None:
        is_full = layer_type(self.config.layer_types, layer, "sliding_attention", 2) == "full_attention"
        return None if is_full else self.config.sliding_window

    def feed_forward(self, x: Operation, layer: int, name: str, residual: Operation | None = None) -> Operation:
        build, config = self.build, self.config
        count, chosen, inner = config.num_local_experts, config.num_experts_per_tok, config.intermediate_size
        logits = router(build, x, f"{name}.router", count, chosen)
        route = Route(logits, chosen, bias=build.checkpoint.vector(f"{name}.router.bias", count))
        if f"{name}.experts.gate_proj" in build.checkpoint:  # GGUF's
            gates, gate_biases = self._stack(f"{name}.experts.gate_proj", inner, self.width)
            ups, up_biases = self._stack(f"{name}.experts.up_proj", inner, self.width)
        else:  # their rows alternate
            both, biases = self._stack(f"{name}.experts.gate_up_proj", 2 * inner, self.width)
            gates, gate_biases = [each[::2] for each in both], biases[:, ::2]
            ups, up_biases = [each[1::2] for each in both], biases[:, 1::2]
        biases = np.hstack([gate_biases, up_biases])
        gate_up = [build.loader.matrix([gate, up], bias) for gate, up, bias in zip(gates, ups, biases, strict=True)]
        downs, biases = self._stack(f"{name}.experts.down_proj", self.width, inner)
        down = [build.loader.matrix([each], bias) for each, bias in zip(downs, biases, strict=True)]
        return Experts(x, route, gate_up, down, limit=config.swiglu_limit, slope=config.swiglu_alpha, residual=residual)

    def _stack(self, name: str, rows: int, columns: int) -> tuple[list[Weight], Floats]:
        checkpoint, count = self.build.checkpoint, self.config.num_local_experts
        matrices = checkpoint.experts(name, count, rows, columns, transposed=True)
        return matrices, np.asarray(checkpoint.weight(f"{name}_bias", count, rows), np.float32)
