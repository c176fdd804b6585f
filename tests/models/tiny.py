"""A tiny config.json for each family that came after Llama's relatives, for `invented` to give weights.

`python -m tests.models.tiny LLAMA_CPP_SOURCE` writes fixtures/, which is what llama.cpp's converter makes of them.
"""

import sys
import tempfile
from pathlib import Path

from tests.models.catalog import FULL, GRANITE, LONG_ROPE, MINISTRAL3_ROPE, SLIDING
from tests.models.converter import convert
from tests.models.invented import write_invented

FIXTURES = Path(__file__).with_name("fixtures")


def _config(model_type: str, name: str, **options) -> dict:
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4096}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {"model_type": model_type, "architectures": [f"{name}ForCausalLM"]} | sizes | ids | options


_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_QWEN35 = {"head_dim": 16, "layer_types": ["linear_attention", FULL], "linear_num_key_heads": 2}
_QWEN35 |= {"linear_num_value_heads": 6, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
_GEMMA = {"head_dim": 8, "sliding_window": 24, "final_logit_softcapping": 5.0}
_GEMMA4 = _GEMMA | {"global_head_dim": 16, "num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2}
_GEMMA4 |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "attention_k_eq_v": True}
_GEMMA4 |= {"num_key_value_heads": 2, "num_global_key_value_heads": 1}
_GEMMA4 |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 32}
_GEMMA4 |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
_GPT_OSS = {"head_dim": 8, "sliding_window": 24, "num_local_experts": 4, "num_experts_per_tok": 2}
_LFM2 = {"layer_types": ["conv", FULL], "block_multiple_of": 8}
_LONG_ROPE = LONG_ROPE | {"short_factor": [1.0, 1.2, 1.5], "long_factor": [2.0, 4.0, 9.0]}

TINY = {
    "qwen3_moe": _config("qwen3_moe", "Qwen3Moe", head_dim=16, norm_topk_prob=True, **_EXPERTS),
    "qwen3_5": _config("qwen3_5_text", "Qwen3_5", **_QWEN35),
    "qwen3_5_moe": _config("qwen3_5_moe_text", "Qwen3_5Moe", shared_expert_intermediate_size=16, **_QWEN35, **_EXPERTS),
    "gemma3": _config("gemma3_text", "Gemma3", num_hidden_layers=6, query_pre_attn_scalar=8, **_GEMMA),
    "gemma4": _config("gemma4_text", "Gemma4", **_GEMMA4),
    "gpt_oss": _config("gpt_oss", "GptOss", max_position_embeddings=131072, **_GPT_OSS),
    "lfm2": _config("lfm2", "Lfm2", **_LFM2),
    "lfm2_moe": _config("lfm2_moe", "Lfm2Moe", num_dense_layers=1, **_LFM2, **_EXPERTS),
    "phi3": _config("phi3", "Phi3", original_max_position_embeddings=64, rope_parameters=_LONG_ROPE, sliding_window=24),
    "smollm3": _config("smollm3", "SmolLM3", no_rope_layers=[1, 0]),
    "granite": _config("granite", "Granite", **GRANITE),
    "ministral3": _config("ministral3", "Ministral3", head_dim=8, rope_parameters=MINISTRAL3_ROPE),
}
FUSED = ["qwen3_5_moe", "gemma4"]  # these also have a file in which the converter fused what it could


def servable(family: str) -> dict:
    """Wide enough for quantization, and with a row for each token of the tests' tokenizer."""
    sizes = {"vocab_size": 512, "vocab_size_per_layer_input": 512, "hidden_size": 64, "intermediate_size": 64}
    sizes["num_attention_heads"] = 8 if family == "phi3" else 2  # which has no head_dim of its own
    return TINY[family] | sizes | {"moe_intermediate_size": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 48}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        folders = {name: write_invented(Path(root, name), config) for name, config in TINY.items()}
        plain = {folder: FIXTURES / f"{name}.gguf" for name, folder in folders.items()}
        fused = {folders[name]: FIXTURES / f"{name}-fused.gguf" for name in FUSED}
        convert(Path(sys.argv[1]), plain, "MOSTLY_BF16", vocabulary=False)
        convert(Path(sys.argv[1]), fused, "MOSTLY_BF16", vocabulary=False, fuse_qkv=True, fuse_gate_up_exps=True)
