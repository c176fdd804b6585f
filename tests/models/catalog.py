"""Small models of each family, with its real head sizes: a model_type and a config for transformers."""


def decoder(heads: int, kv_heads: int, width: int, **options):
    sizes = {"vocab_size": 259, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 256}
    sizes["pad_token_id"] = 0
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": width} | options


GPT2 = {"vocab_size": 259, "n_embd": 128, "n_head": 2, "n_layer": 2, "n_positions": 128}
SLIDING, FULL = "sliding_attention", "full_attention"
QWEN35 = decoder(2, 1, 64, head_dim=256, num_hidden_layers=3, linear_num_key_heads=2, linear_num_value_heads=4)
QWEN35["layer_types"] = ["linear_attention", FULL, "linear_attention"]
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GEMMA3 = decoder(2, 1, 64, head_dim=256, sliding_window=20, layer_types=[SLIDING, FULL])
GEMMA4 = GEMMA3 | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 259}
GEMMA4_SHARING = GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "final_logit_softcapping": 3.0,
}
GEMMA4_EXPERTS = GEMMA4 | {
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
GPT_OSS = decoder(4, 2, 64, head_dim=64, sliding_window=20, num_local_experts=8, max_position_embeddings=131072)
LFM2 = decoder(2, 1, 128, num_hidden_layers=3, layer_types=["conv", FULL, "conv"])
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 48 for index in range(48)],
    "long_factor": [1 + index / 4 for index in range(48)],
}
MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
GRANITE = {"embedding_multiplier": 12, "attention_multiplier": 0.05, "residual_multiplier": 0.5, "logits_scaling": 0.8}
GRANITE_4 = GRANITE | {"layer_types": [FULL] * 2, "shared_intermediate_size": 96}
GRANITE_4 |= {"num_local_experts": 0, "num_experts_per_tok": 0}

FAMILIES = {
    "llama": ("llama", decoder(4, 1, 512, dtype="bfloat16")),
    "llama with biases": ("llama", decoder(2, 2, 160, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)),
    "mistral": ("mistral", decoder(4, 1, 160, head_dim=128, sliding_window=21, dtype="float16")),
    "mistral without a window": ("mistral", decoder(2, 1, 128, sliding_window=None)),
    "qwen2": ("qwen2", decoder(7, 1, 448, tie_word_embeddings=True, rope_theta=1e6, sliding_window=8)),
    "qwen2 with a window": (
        "qwen2",
        decoder(2, 1, 128, use_sliding_window=True, sliding_window=9, max_window_layers=1),
    ),
    "qwen3": ("qwen3", decoder(4, 2, 128, head_dim=128, tie_word_embeddings=True, dtype="bfloat16")),
    "gpt2": ("gpt2", GPT2),
    "gpt2 with options": (
        "gpt2",
        GPT2 | {"n_inner": 96, "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    ),
    "qwen3_moe": ("qwen3_moe", decoder(2, 1, 64, head_dim=128, norm_topk_prob=True, **EXPERTS)),
    "qwen3_moe with options": (
        "qwen3_moe",
        decoder(2, 1, 64, num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[1], **EXPERTS)
        | {"use_sliding_window": True, "sliding_window": 20, "attention_bias": True},
    ),
    "qwen3_5": ("qwen3_5_text", QWEN35 | {"tie_word_embeddings": True}),
    "qwen3_5 with odd sizes": (
        "qwen3_5_text",
        QWEN35
        | {"linear_key_head_dim": 24, "linear_value_head_dim": 40, "linear_num_value_heads": 6}
        | {"linear_conv_kernel_dim": 2, "attention_bias": True, "head_dim": 96, "dtype": "bfloat16"},
    ),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 64}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3 with options": (
        "gemma3_text",
        GEMMA3
        | {"query_pre_attn_scalar": 168, "final_logit_softcapping": 3.0, "attention_bias": True}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "tie_word_embeddings": False},
    ),
    "gemma4 with shared KV": ("gemma4_text", GEMMA4_SHARING),
    "gemma4 with experts": ("gemma4_text", GEMMA4_EXPERTS),
    "gemma4 with everything": (
        "gemma4_text",
        GEMMA4_EXPERTS
        | {key: value for key, value in GEMMA4_SHARING.items() if key != "num_key_value_heads"}
        | {"attention_bias": True, "tie_word_embeddings": False, "use_bidirectional_attention": "vision"}
        | {"head_dim": 32, "global_head_dim": 64},
    ),
    "gemma4_unified": ("gemma4_unified_text", GEMMA3 | {"attention_k_eq_v": True}),
    "gpt_oss": ("gpt_oss", GPT_OSS),
    "gpt_oss with a low limit": ("gpt_oss", GPT_OSS | {"swiglu_limit": 0.7, "swiglu_alpha": 1.2, "dtype": "bfloat16"}),
    "lfm2": ("lfm2", LFM2 | {"block_multiple_of": 32, "intermediate_size": 100}),
    "lfm2 with biases": ("lfm2", LFM2 | {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}),
    "lfm2_moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}),
    "lfm2_moe with options": (
        "lfm2_moe",
        LFM2
        | EXPERTS
        | {"num_dense_layers": 0, "use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 0.7},
    ),
    "phi3": ("phi3", decoder(2, 2, 192, sliding_window=20)),
    "phi3 with LongRoPE": ("phi3", decoder(2, 1, 256, original_max_position_embeddings=64, rope_parameters=LONG_ROPE)),
    "smollm3": ("smollm3", decoder(1, 1, 128, num_hidden_layers=4)),
    "smollm3 with a window": (
        "smollm3",
        decoder(2, 1, 64, no_rope_layers=[0, 1], use_sliding_window=True, sliding_window=20),
    ),
    "granite": ("granite", decoder(2, 1, 128, **GRANITE)),
    "granite 4": ("granitemoehybrid", decoder(2, 1, 128, **GRANITE_4, position_embedding_type="rope")),
    "granite 4 without RoPE": ("granitemoehybrid", decoder(2, 1, 128, **GRANITE_4)),
    "ministral3": ("ministral3", decoder(2, 1, 64, head_dim=128, rope_parameters=MINISTRAL3_ROPE)),
}

_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
MULTIMODAL = {
    "qwen3_5": {"text_config": QWEN35, "vision_config": _QWEN_TOWER},
    "qwen3_5_moe": {"text_config": FAMILIES["qwen3_5_moe"][1], "vision_config": _QWEN_TOWER},
    "gemma3": {"text_config": GEMMA3, "vision_config": _TOWER},
    "gemma4": {"text_config": GEMMA4_SHARING, "vision_config": _TOWER | {"num_key_value_heads": 2}},
    "mistral3": {"text_config": FAMILIES["ministral3"][1] | {"model_type": "ministral3"}, "vision_config": _TOWER},
}
