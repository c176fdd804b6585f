"""Qwen3 with a mixture of experts in place of some or all of its MLPs."""

from baton.backends.ops import Experts, Operation, Route
from baton.models.experts import expert_matrices, router
from baton.models.llama import Decoder
from baton.models.qwen import Qwen2Config
from baton.models.settings import Count, Size


class Qwen3MoeConfig(Qwen2Config, kw_only=True):
    intermediate_size: Count = 6144
    num_key_value_heads: Count | None = 4
    moe_intermediate_size: Count = 768
    num_experts: Size = 128
    num_local_experts: Size | None = None  # as transformers 5 saves it
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None


class Qwen3Moe(Decoder):
    settings = Qwen3MoeConfig
    config: Qwen3MoeConfig
    head_norms = ("q_norm", "k_norm")

    def window_of(self, layer: int) -> int | None:
        return self.config.window

    def feed_forward(self, x: Operation, layer: int, name: str, residual: Operation | None = None) -> Operation:
        build, config = self.build, self.config
        count = config.num_experts if config.num_local_experts is None else config.num_local_experts
        if not count or layer in (config.mlp_only_layers or ()) or (layer + 1) % config.decoder_sparse_step:
            return super().feed_forward(x, layer, name, residual)
        chosen, inner = config.num_experts_per_tok, config.moe_intermediate_size
        route = Route(router(build, x, f"{name}.gate", count, chosen), chosen, normalized=config.norm_topk_prob)
        matrices = expert_matrices(build, f"{name}.experts", count, self.width, inner, self.mlp_names)
        return Experts(x, route, *matrices, self.function, residual=residual)
