"""GPT-2: learned positions, layer norm, biases everywhere, and matrices stored as [inputs, outputs]."""

from dataclasses import dataclass

from msgspec import Struct

from baton.backends.ops import Attention, KVShape, Loader, Matrix, Network, Ops, Tensor, Vector
from baton.checkpoints.checkpoint import Checkpoint
from baton.models.settings import Count, Positive, activation
from baton.request.errors import SetupError


class Config(Struct, kw_only=True):
    vocab_size: Count = 50257
    n_positions: Count = 1024
    n_embd: Count = 768
    n_layer: Count = 12
    n_head: Count = 12
    n_inner: Count | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True


@dataclass(frozen=True)
class _Layer:
    attention_norm: tuple[Vector, Vector]
    qkv: Matrix
    attention: Attention
    attention_out: Matrix
    mlp_norm: tuple[Vector, Vector]
    up: Matrix
    down: Matrix


def load(checkpoint: Checkpoint, loader: Loader) -> Network:
    config = checkpoint.settings(Config)
    width, inner, epsilon = config.n_embd, config.n_inner or 4 * config.n_embd, config.layer_norm_epsilon
    if width % config.n_head:
        raise SetupError(f"{checkpoint.name}: n_embd {width} does not divide into {config.n_head} heads")
    kv = KVShape(config.n_layer, config.n_head, width // config.n_head)
    function = activation(config.activation_function)
    root = "" if "wte.weight" in checkpoint else "transformer."
    checkpoint.check_depth(f"{root}h", kv.layers)
    scale = kv.head_size**-0.5 if config.scale_attn_weights else 1.0

    def norm(name: str) -> tuple[Vector, Vector]:
        weight, bias = (loader.vector(checkpoint.vector(f"{root}{name}.{part}", width)) for part in ("weight", "bias"))
        return weight, bias

    def linear(name: str, outputs: int, inputs: int) -> Matrix:
        weight = checkpoint.weight(f"{root}{name}.weight", outputs, inputs, transposed=True)
        return loader.matrix([weight], checkpoint.vector(f"{root}{name}.bias", outputs))

    def layer(index: int) -> _Layer:
        divisor = index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        return _Layer(
            attention_norm=norm(f"h.{index}.ln_1"),
            qkv=linear(f"h.{index}.attn.c_attn", 3 * width, width),
            attention=Attention(index, kv.heads, scale / divisor),
            attention_out=linear(f"h.{index}.attn.c_proj", width, width),
            mlp_norm=norm(f"h.{index}.ln_2"),
            up=linear(f"h.{index}.mlp.c_fc", inner, width),
            down=linear(f"h.{index}.mlp.c_proj", width, inner),
        )

    embeddings = head = loader.table(checkpoint.weight(f"{root}wte.weight", config.vocab_size, width))
    if not config.tie_word_embeddings:
        head = loader.table(checkpoint.weight("lm_head.weight", config.vocab_size, width))
    positions = loader.table(checkpoint.weight(f"{root}wpe.weight", config.n_positions, width), exact=True)
    layers = [layer(index) for index in range(kv.layers)]
    last_norm = norm("ln_f")

    def forward(ops: Ops) -> Tensor:
        x = ops.embed(embeddings, positions)
        for each in layers:
            qkv = ops.linear(ops.layer_norm(x, *each.attention_norm, epsilon), each.qkv)
            x = ops.linear(ops.attend(qkv, each.attention), each.attention_out, residual=x)
            up = ops.linear(ops.layer_norm(x, *each.mlp_norm, epsilon), each.up)
            x = ops.linear(ops.activate(up, function, gated=False), each.down, residual=x)
        return ops.layer_norm(x, *last_norm, epsilon)

    return Network(forward, head, kv, config.vocab_size, config.n_positions)
