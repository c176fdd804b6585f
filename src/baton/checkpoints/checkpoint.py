"""A model's settings and tensors under transformers' names, whichever format they came from."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from baton.checkpoints import hashes
from baton.checkpoints.json_files import parse
from baton.checkpoints.progress import Progress
from baton.checkpoints.safetensors_file import list_tensors
from baton.checkpoints.stored import FLOATS, Stored
from baton.checkpoints.tensor_names import text_model_tensors
from baton.checkpoints.text_files import TextFiles
from baton.checkpoints.weights import Weight
from baton.request.errors import SetupError

T = TypeVar("T")

_NOT_CONTENT = {"_name_or_path", "transformers_version", "torch_dtype", "dtype", "use_cache"}
_TIED, _HEAD = "tie_word_embeddings", "lm_head.weight"
_EMBEDDINGS = ("model.embed_tokens.weight", "transformer.wte.weight", "wte.weight")


class Checkpoint:
    def __init__(
        self,
        name: str,
        config: dict[str, Any],
        tensors: Mapping[str, Stored],
        text: Callable[[], TextFiles],
        modules: Mapping[str, Any] | None = None,
    ) -> None:
        self.name = name
        self.config = config  # spelled as in config.json
        self.tensors = dict(tensors)
        self.modules = modules or {}  # sentence-transformers' JSON files, parsed, by paths such as "modules.json"
        self._text = text
        self._on_read: Callable[[Stored], object] = lambda _: None
        if _HEAD in tensors and config.get(_TIED) is not False:
            self._settle_head()

    def _settle_head(self) -> None:
        """As in transformers, a stored head is used even if the config ties it, unless it repeats the embeddings."""
        is_gpt2, head = self.config.get("model_type") == "gpt2", self.tensors[_HEAD]
        embeddings = next((self.tensors[name] for name in _EMBEDDINGS if name in self.tensors), None)
        if self.config.get(_TIED, is_gpt2) and (embeddings is None or hashes.are_equal(head, embeddings)):
            del self.tensors[_HEAD]
            if embeddings is None:
                self.tensors[_EMBEDDINGS[is_gpt2]] = head
        else:
            self.config = self.config | {_TIED: False}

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
        return hashes.content_hash([config, self.modules], self.tensors)

    def with_arrays(self, arrays: Mapping[str, NDArray[Any]]) -> "Checkpoint":
        """This model with a trainer's whole state_dict in place of its tensors."""
        return self._with_tensors({name: Stored.of(array) for name, array in arrays.items()})

    def with_file(self, path: str | Path) -> "Checkpoint":
        """The same, for a state_dict saved as one safetensors file."""
        return self._with_tensors(list_tensors(Path(path)))

    def _with_tensors(self, tensors: Mapping[str, Stored]) -> "Checkpoint":
        config = {key: value for key, value in self.config.items() if key != "quantization_config"}
        text = self.text_files
        # A GGUF file keeps its RoPE scaling in tensors, which no trainer has.
        rope = {name: stored for name, stored in self.tensors.items() if name.startswith("rope_")}
        return Checkpoint(
            self.name, config, rope | text_model_tensors("the state_dict", tensors), lambda: text, self.modules
        )

    def check_tokenizer(self) -> None:
        import tokenizers

        source = self.text_files["tokenizer.json"]
        try:
            tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises plain `Exception`
            raise SetupError(f"the tokenizer of {self.name} cannot be read: {error}") from None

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
        weight = self._read(name, shape, transposed)
        return _packed(weight) if isinstance(weight, np.ndarray) else weight

    def experts(self, name: str, count: int, outputs: int, inputs: int, transposed: bool = False) -> list[Weight]:
        """The matrices of a tensor that stacks them."""
        stack = self._read(name, (count, outputs, inputs), transposed)
        if isinstance(stack, np.ndarray):
            return [_packed(matrix) for matrix in stack]
        return [stack[start : start + outputs] for start in range(0, count * outputs, outputs)]

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        values = self.weight(name, size)
        assert isinstance(values, np.ndarray)  # only matrices are kept quantized
        return values.astype(np.float32)

    def _read(self, name: str, shape: tuple[int, ...], transposed: bool) -> Weight:
        stored = self.tensors.get(name)
        if stored is None:
            raise SetupError(f"{self.name} lacks the tensor {name}")
        transposed = transposed and not stored.outputs_first
        expected = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        if stored.shape != expected:
            raise SetupError(f"{self.name}: {name} has shape {list(stored.shape)}; its config implies {list(expected)}")
        weight = stored.decode(*stored.raw())
        self._on_read(stored)
        if not isinstance(weight, np.ndarray):
            return weight
        if weight.dtype not in FLOATS:
            raise SetupError(f"{self.name}: {name} is {stored.format}; expected bfloat16, float16 or float32")
        return weight.swapaxes(-1, -2) if transposed else weight

    @contextmanager
    def progress(self) -> Iterator[None]:
        """Shows how much has been read, if that takes a while."""
        with Progress(desc="loading weights", total=sum(stored.size for stored in self.tensors.values())) as bar:
            before, self._on_read = self._on_read, lambda stored: bar.update(stored.size)
            try:
                yield
            finally:
                self._on_read = before


def _packed(array: NDArray[Any]) -> NDArray[Any]:
    return np.require(array, requirements=["C_CONTIGUOUS", "ALIGNED"])
