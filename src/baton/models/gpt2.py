"""GPT-2: learned positions, layer norm, biases everywhere, and matrices stored as [inputs, outputs]."""

from msgspec import Struct

from baton.backends.network import Network
from baton.backends.ops import Activate, Add, Attend, Embed, Operation
from baton.models.builder import Builder
from baton.models.exact_math import inverse_root
from baton.models.settings import Count, Positive, activation
from baton.request.errors import SetupError


class Gpt2Config(Struct, kw_only=True):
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


def load(build: Builder) -> Network:
    config = build.checkpoint.settings(Gpt2Config)
    width, inner, epsilon = config.n_embd, config.n_inner or 4 * config.n_embd, config.layer_norm_epsilon
    heads, size = config.n_head, config.n_embd // config.n_head
    if width % heads:
        raise SetupError(f"{build.checkpoint.name}: n_embd {width} does not divide into {heads} heads")
    function = activation(config.activation_function)
    root = "" if "wte.weight" in build.checkpoint else "transformer."
    build.checkpoint.check_depth(f"{root}h", config.n_layer)
    scale = inverse_root(size) if config.scale_attn_weights else 1.0

    def linear(x: Operation, name: str, rows: int, residual: Operation | None = None) -> Operation:
        return build.linear(x, name, rows, bias=True, residual=residual, transposed=True)

    embeddings = head = build.table(f"{root}wte", config.vocab_size, width)
    if not config.tie_word_embeddings:
        head = build.table("lm_head", config.vocab_size, width)
    positions = build.table(f"{root}wpe", config.n_positions, width, exact=True)
    x: Operation = Add(Embed(embeddings), Embed(positions, by="position"))
    for index in range(config.n_layer):
        block, divisor = f"{root}h.{index}", index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        qkv = linear(build.layer_norm(x, f"{block}.ln_1", epsilon), f"{block}.attn.c_attn", 3 * width)
        x = linear(Attend(qkv, heads, heads, size, scale / divisor), f"{block}.attn.c_proj", width, residual=x)
        up = linear(build.layer_norm(x, f"{block}.ln_2", epsilon), f"{block}.mlp.c_fc", inner)
        x = linear(Activate(up, function), f"{block}.mlp.c_proj", width, residual=x)
    return Network(build.layer_norm(x, f"{root}ln_f", epsilon), head, config.n_positions)
