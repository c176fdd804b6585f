"""A model's settings and tensors under transformers' names, whichever format they came from."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from baton.checkpoints.json_files import parse
from baton.checkpoints.safetensors_file import list_tensors
from baton.checkpoints.stored import FLOATS, Stored
from baton.checkpoints.text_files import TextFiles
from baton.checkpoints.weights import Quantized, Weight
from baton.request.errors import SetupError

T = TypeVar("T")

_NOT_CONTENT = {"_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache"}


class Checkpoint:
    def __init__(
        self, name: str, config: dict[str, Any], tensors: Mapping[str, Stored], text: Callable[[], TextFiles]
    ) -> None:
        self.name = name
        self.config = config  # spelled as in config.json
        self.tensors = dict(tensors)
        self._text = text
        self._on_read: Callable[[], None] = lambda: None
        if config.get("tie_word_embeddings") and "lm_head.weight" in tensors:  # a second name for one tensor
            self.tensors.setdefault("model.embed_tokens.weight", self.tensors.pop("lm_head.weight"))

    @cached_property
    def text_files(self) -> TextFiles:
        return self._text()

    @property
    def eos_ids(self) -> list[int]:
        return list(json.loads(self.text_files["generation_config.json"])["eos_token_id"])

    @cached_property
    def content_hash(self) -> str:
        """Covers the config and every byte of every tensor, but not paths, sharding or order.

        It tells weights apart at memory speed. It is no defence against someone who crafts a collision.
        """
        config = {key: value for key, value in self.config.items() if key not in _NOT_CONTENT}
        digest = xxhash.xxh3_128(json.dumps(config, sort_keys=True).encode())
        for name, stored in sorted(self.tensors.items()):
            digest.update(json.dumps([name, stored.format, stored.shape]).encode())
            for array in stored.raw():
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def with_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> "Checkpoint":
        """This model with a trainer's whole state_dict in place of its tensors."""
        return self._with_tensors({name: Stored.of(array) for name, array in arrays.items()})

    def with_file(self, path: str | Path) -> "Checkpoint":
        """The same, for a state_dict saved as one safetensors file."""
        return self._with_tensors(list_tensors(Path(path)))

    def _with_tensors(self, tensors: Mapping[str, Stored]) -> "Checkpoint":
        config = {key: value for key, value in self.config.items() if key != "quantization_config"}
        text = self.text_files
        return Checkpoint(self.name, config, tensors, lambda: text)

    def settings(self, schema: type[T]) -> T:
        return parse(self.config, schema, f"the config of {self.name}")

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def check_depth(self, prefix: str, layers: int) -> None:
        """A layer beyond the config's count would be left out without a sign."""
        for name in self.tensors:
            if name.startswith(f"{prefix}.{layers}."):
                raise SetupError(f"{self.name} has the tensor {name}, but its config has only {layers} layers")

    def weight(self, name: str, *shape: int, transposed: bool = False) -> Weight:
        """`transposed` says that this architecture stores the matrix as [inputs, outputs]."""
        stored = self.tensors.get(name)
        if stored is None:
            raise SetupError(f"{self.name} lacks the tensor {name}")
        transposed = transposed and not stored.outputs_first
        expected = shape[::-1] if transposed else shape
        if stored.shape != expected:
            raise SetupError(f"{self.name}: {name} has shape {list(stored.shape)}; its config implies {list(expected)}")
        weight = stored.decode(*stored.raw())
        self._on_read()
        if isinstance(weight, Quantized):
            return weight
        if weight.dtype not in FLOATS:
            raise SetupError(f"{self.name}: {name} is {stored.format}; expected bfloat16, float16 or float32")
        return np.require(weight.T if transposed else weight, requirements=["C_CONTIGUOUS", "ALIGNED"])

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        values = self.weight(name, size)
        assert not isinstance(values, Quantized)  # only matrices are kept quantized
        return values.astype(np.float32)

    @contextmanager
    def progress(self) -> Iterator[None]:
        """Shows a bar on a terminal while tensors are read."""
        if not (sys.stderr and sys.stderr.isatty()):
            yield
            return
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            task, before = bar.add_task("Loading weights", total=len(self.tensors)), self._on_read
            self._on_read = lambda: bar.advance(task)
            try:
                yield
            finally:
                self._on_read = before
