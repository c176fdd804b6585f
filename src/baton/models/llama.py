"""Llama's decoder, as parts that a family replaces one by one."""

from collections.abc import Sequence
from functools import cached_property

from baton.backends.network import Network
from baton.backends.ops import Activate, Activation, Attend, Embed, Floats, Linear, Norm, Operation, Rope
from baton.models.builder import Builder
from baton.models.exact_math import inverse_root
from baton.models.rope import RopeConfig, load_rope
from baton.models.settings import Count, Positive, activation
from baton.request.errors import SetupError


class DecoderConfig(RopeConfig, kw_only=True):
    """A family adds its own fields, and gives the defaults that transformers has for it."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    hidden_act: str = "silu"
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False


class Decoder:
    """In the methods, `layer` is a layer's number, and `name` is a module's name in transformers."""

    settings: type[DecoderConfig] = DecoderConfig
    final_norm = "model.norm"
    mlp_names: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
    head_norms: Sequence[str] = ()  # the names of the queries' and the keys', if there are any
    norms_add_one = False  # a norm multiplies by 1 + its weight
    qkv_bias = False  # whatever the config says
    partial_rope = False

    def __init__(self, build: Builder) -> None:
        self.build = build
        self.config = config = build.checkpoint.settings(self.settings)
        self.width, self.heads = config.hidden_size, config.num_attention_heads
        self.kv_heads = config.num_key_value_heads or self.heads
        self.head_size = config.head_dim or self.width // self.heads
        self.context = config.max_position_embeddings  # a RoPE may extend it
        self.check_heads(self.kv_heads, self.head_size)

    @classmethod
    def load(cls, build: Builder) -> Network:
        return cls(build).network()

    def network(self) -> Network:
        build, config = self.build, self.config
        build.checkpoint.check_depth("model.layers", config.num_hidden_layers)
        # The largest tensors go first, while memory is still empty.
        table = head = build.table("model.embed_tokens", config.vocab_size, self.width)
        if not config.tie_word_embeddings:
            head = build.table("lm_head", config.vocab_size, self.width)
        x = self.begin(Embed(table))
        for layer in range(config.num_hidden_layers):
            x = self.block(x, layer, f"model.layers.{layer}")
        return Network(self.end(x), head, self.context)

    def begin(self, embeddings: Operation) -> Operation:
        return embeddings

    def block(self, x: Operation, layer: int, name: str) -> Operation:
        x = self.attention(self.norm(x, f"{name}.input_layernorm"), layer, f"{name}.self_attn", x)
        return self.feed_forward(self.norm(x, f"{name}.post_attention_layernorm"), layer, f"{name}.mlp", x)

    def end(self, x: Operation) -> Operation:
        return self.norm(x, self.final_norm)

    def attention(self, x: Operation, layer: int, name: str, residual: Operation | None = None) -> Operation:
        y = self.attend(self.qkv(x, name), layer, name)
        return self.build.linear(y, f"{name}.o_proj", self.width, self.config.attention_bias, residual)

    def qkv(self, x: Operation, name: str) -> Operation:
        counts = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}
        parts = [(f"{name}.{letter}_proj", count * self.head_size) for letter, count in counts.items()]
        return self.build.fused(x, parts, self.qkv_bias or self.config.attention_bias)

    def attend(self, qkv: Operation, layer: int, name: str) -> Attend:
        norms = [self.norm_weight(f"{name}.{norm}", self.head_size) for norm in self.head_norms]
        return Attend(
            qkv,
            self.heads,
            self.kv_heads,
            self.head_size,
            scale=inverse_root(self.head_size),
            rope=self.rope_of(layer),
            window=self.window_of(layer),
            query_norm=norms[0] if norms else None,
            key_norm=norms[1] if norms else None,
            norm_epsilon=self.epsilon,
        )

    def rope_of(self, layer: int) -> Rope | None:
        return self._rope

    def window_of(self, layer: int) -> int | None:
        return None

    def feed_forward(self, x: Operation, layer: int, name: str, residual: Operation | None = None) -> Operation:
        return self.mlp(x, name, self.config.intermediate_size, residual)

    def mlp(self, x: Operation, name: str, inner: int, residual: Operation | None = None) -> Linear:
        gate, up, down = (f"{name}.{each}" for each in self.mlp_names)
        y = self.build.fused(x, [(gate, inner), (up, inner)], self.config.mlp_bias)
        return self.build.linear(
            Activate(y, self.function, gated=True), down, self.width, self.config.mlp_bias, residual
        )

    def norm(self, x: Operation, name: str) -> Norm:
        return Norm(x, self.norm_weight(name, x.width), self.epsilon)

    def norm_weight(self, name: str, size: int) -> Floats:
        weight = self.build.vector(name, size)
        return weight + 1 if self.norms_add_one else weight

    @property
    def epsilon(self) -> float:
        return self.config.rms_norm_eps

    @property
    def function(self) -> Activation:
        return activation(self.config.hidden_act)

    def check_heads(self, kv_heads: int, size: int) -> None:
        if self.heads % kv_heads or size % 2 or not 0 < size <= 1024:
            raise self.refusal(f"{self.heads} heads of size {size} cannot share {kv_heads} KV heads")

    def refusal(self, reason: str) -> SetupError:
        return SetupError(f"{self.build.checkpoint.name}: {reason}")

    @cached_property
    def _rope(self) -> Rope:
        settings = self.config.rope_settings()
        rope, self.context = load_rope(self.build, settings, self.head_size, self.context, self.partial_rope)
        return rope
