"""A random model of any family, written without torch: each tensor is invented when the family's code asks for it."""

import json
import re
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import save_file

from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.stored import BFLOAT16, Stored
from baton.models import load_network
from tests.support.models import write_tokenizer

_NEAR_ZERO = re.compile(r"bias$|sinks$")
_ADDING_ONE = re.compile(r"(qwen3_5|gemma3)\w* .*(?<!linear_attn\.)norm\.weight")
_DISTINCT = 100_003  # values in a tensor. A larger one repeats them, out of step with its rows


class _Inventor(Checkpoint):
    def __init__(self, config, seed):
        super().__init__("invented", config, {}, dict)
        self.seed, self.arrays = seed, {}

    def __contains__(self, name):
        return self.config["model_type"].startswith("gemma4") and name.endswith("experts.down_proj")

    def _read(self, name, shape, transposed):
        stored = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        random = np.random.default_rng([self.seed, zlib.crc32(name.encode())])
        noise = random.random(min(np.prod(shape), _DISTINCT), np.float32) * 2 - 1
        if name.endswith("A_log"):
            values = 3.5 * noise - 1.5
        elif _NEAR_ZERO.search(name) or _ADDING_ONE.fullmatch(f"{self.config['model_type']} {name}"):
            values = 0.3 * noise
        else:
            values = 1 + 0.3 * noise if len(shape) == 1 else 2.5 * noise / np.float32(np.sqrt(shape[-1]))
        self.arrays[name] = np.resize(values.astype(BFLOAT16), stored)
        self.tensors[name] = Stored.of(self.arrays[name])
        return super()._read(name, shape, transposed)


class _Measurer:
    def matrix(self, parts, bias=None):
        return SimpleNamespace(rows=sum(len(part) for part in parts), columns=parts[0].shape[1])

    def table(self, weight, exact=False):
        return self.matrix([weight])


def invented_arrays(config: dict, seed: int = 0) -> dict[str, np.ndarray]:
    """The state_dict, in bfloat16."""
    inventor = _Inventor(config, seed)
    load_network(inventor, _Measurer())
    return inventor.arrays


def write_invented(folder: Path, config: dict, seed: int = 0) -> Path:
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(invented_arrays(config, seed), folder / "model.safetensors", {"format": "pt"})
    return folder
