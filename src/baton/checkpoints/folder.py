"""A folder as transformers saves it: config.json and one or more safetensors files."""

from functools import partial
from pathlib import Path
from typing import Any

from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.gptq import present_gptq
from baton.checkpoints.json_files import parse, read_json
from baton.checkpoints.locate import shard_names
from baton.checkpoints.safetensors_file import list_tensors
from baton.checkpoints.stored import Stored
from baton.checkpoints.text_files import text_files_in
from baton.request.errors import SetupError


def open_folder(name: str, folder: Path) -> Checkpoint:
    config = read_json(folder / "config.json")
    tensors: dict[str, Stored] = {}
    for shard in shard_names(folder):
        if not (folder / shard).is_file():
            raise SetupError(f"{folder} lacks the weights file {shard}")
        tensors |= list_tensors(folder / shard)
    quantization = config.get("quantization_config") or read_json(folder / "quantize_config.json", optional=True)
    if quantization:
        tensors = present_gptq(name, parse(quantization, dict[str, Any], f"quantization_config of {name}"), tensors)
    return Checkpoint(name, config, tensors, partial(text_files_in, folder))
