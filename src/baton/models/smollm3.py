"""SmolLM3: Llama in which some layers have no RoPE."""

from baton.backends.ops import Rope
from baton.models.llama import Decoder, DecoderConfig
from baton.models.settings import Count, WindowTypes, layer_type


class SmolLm3Config(DecoderConfig, kw_only=True):
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    rope_theta: float | None = 2e6
    tie_word_embeddings: bool = True
    no_rope_layers: list[int | bool] | None = None  # despite its name, 1 for each layer that has RoPE
    no_rope_layer_interval: Count = 4
    use_sliding_window: bool = False
    sliding_window: Count | None = None
    layer_types: WindowTypes | None = None


class SmolLm3(Decoder):
    settings = SmolLm3Config
    config: SmolLm3Config

    def rope_of(self, layer: int) -> Rope | None:
        listed = self.config.no_rope_layers
        if listed is not None and layer >= len(listed):
            raise self.refusal(f"no_rope_layers has only {len(listed)} entries, which is fewer than its layers")
        has_rope = (layer + 1) % self.config.no_rope_layer_interval if listed is None else listed[layer]
        return super().rope_of(layer) if has_rope else None

    def window_of(self, layer: int) -> int | None:
        config = self.config
        if config.layer_types is None:
            return config.sliding_window if config.use_sliding_window and not self.rope_of(layer) else None
        return None if layer_type(config.layer_types, layer, "", 1) == "full_attention" else config.sliding_window
