"""Small LoRA adapters for the tiny model, in PEFT's layout, made without PEFT."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save, save_file

from tests.support.models import tiny_llama_arrays

CONFIG = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"]}


def lora_arrays(seed: int) -> dict[str, np.ndarray]:
    rng, arrays = np.random.default_rng(seed), {}
    for name, weight in tiny_llama_arrays().items():
        if name.split(".")[-2] in CONFIG["target_modules"]:
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            arrays[f"{stem}.lora_A.weight"] = 0.1 * rng.standard_normal((4, weight.shape[1]), np.float32)
            arrays[f"{stem}.lora_B.weight"] = 0.1 * rng.standard_normal((weight.shape[0], 4), np.float32)
    return arrays


def write_lora(folder: Path, seed: int, **config: object) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(CONFIG | config))
    save_file(lora_arrays(seed), folder / "adapter_model.safetensors")
    return str(folder)


def lora_upload(seed: int) -> bytes:
    """The body for POST /control/adapter."""
    return save(lora_arrays(seed), {"adapter_config": json.dumps(CONFIG)})
