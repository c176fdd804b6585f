"""A folder as transformers saves it: config.json and one or more safetensors files."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.gptq import present_gptq
from baton.checkpoints.json_files import parse, read_json, read_json_value
from baton.checkpoints.locate import ADAPTER_CONFIG, MODULE_FILES, Check, shard_names
from baton.checkpoints.mxfp4 import present_mxfp4
from baton.checkpoints.safetensors_file import list_tensors
from baton.checkpoints.stored import Stored
from baton.checkpoints.tensor_names import text_model_tensors
from baton.checkpoints.text_files import text_files_in
from baton.request.errors import SetupError

log = logging.getLogger(__name__)


def open_folder(name: str, folder: Path) -> Checkpoint:
    config = _config(name, folder)
    if (folder / ADAPTER_CONFIG).exists():
        log.warning("%s also has an %s, which is not applied; --lora serves an adapter", name, ADAPTER_CONFIG)
    tensors: dict[str, Stored] = {}
    for shard in shard_names(folder):
        if not (folder / shard).is_file():
            raise SetupError(f"{folder} lacks the weights file {shard}; Baton reads safetensors and GGUF weights")
        tensors |= list_tensors(folder / shard)
    return _checkpoint(name, folder, config, text_model_tensors(name, tensors))


def check_folder(name: str, folder: Path, check: Check | None) -> None:
    """Raises for all that the small files show to be wrong."""
    checkpoint = _checkpoint(name, folder, _config(name, folder), {})
    if check:
        check(checkpoint)
    checkpoint.check_tokenizer()


def _checkpoint(name: str, folder: Path, config: dict[str, Any], tensors: dict[str, Stored]) -> Checkpoint:
    quantization = config.get("quantization_config") or read_json(folder / "quantize_config.json", optional=True)
    if quantization:
        quantization = parse(quantization, dict[str, Any], f"quantization_config of {name}")
        is_mxfp4 = quantization.get("quant_method") == "mxfp4"
        tensors = present_mxfp4(name, tensors) if is_mxfp4 else present_gptq(name, quantization, tensors)
    paths = sorted(path for pattern in MODULE_FILES for path in folder.glob(pattern))
    modules = {path.relative_to(folder).as_posix(): read_json_value(path) for path in paths}
    return Checkpoint(name, config, tensors, partial(text_files_in, folder), modules)


def _config(name: str, folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").exists() and (folder / ADAPTER_CONFIG).exists():
        base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "BASE_MODEL"
        raise SetupError(f"{name} is an adapter, not a model; serve {base} with --lora NAME={name}")
    config = read_json(folder / "config.json")
    if not config.get("text_config"):
        return config
    return _text_config(config, parse(config["text_config"], dict[str, Any], f"text_config of {name}"))


def _text_config(whole: dict[str, Any], text: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model's text model. Its head and its quantization are described outside it."""
    config = {"model_type": f"{whole.get('model_type')}_text"} | text
    config.pop("architectures", None)
    if whole.get("quantization_config"):
        config["quantization_config"] = whole["quantization_config"]
    if "tie_word_embeddings" in whole:
        config["tie_word_embeddings"] = bool(whole["tie_word_embeddings"] or text.get("tie_word_embeddings"))
    return config
