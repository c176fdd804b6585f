"""A tokenizer.json, taken apart. The vocabulary and the merges, which are nearly all of it, are not parsed unasked."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from baton.checkpoints.json_files import read_json, read_text
from baton.request.errors import SetupError

T = TypeVar("T")


class AddedToken(Struct):
    content: str
    id: int = -1
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool | None = None  # unless it is said, only special tokens are matched before normalizing
    special: bool = False


class _WholeTokenizer(Struct):
    model: dict[str, Raw]
    added_tokens: list[AddedToken] = []
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None
    post_processor: dict[str, Any] | None = None
    decoder: dict[str, Any] | None = None


@dataclass
class Parts:
    path: Path
    model: dict[str, Any]
    added: list[AddedToken]
    steps: dict[str, Any]  # normalizer, pre_tokenizer, post_processor and decoder

    @classmethod
    def read(cls, folder: Path) -> "Parts":
        path = folder / "tokenizer.json"
        if not path.exists():
            return cls(path, _older_model(folder), [], {})
        file = _decode(path, read_text(path), _WholeTokenizer)
        if "vocab" not in file.model:
            raise SetupError(f"{path} is damaged: it has no vocabulary")
        steps = {name: getattr(file, name) for name in ("normalizer", "pre_tokenizer", "post_processor", "decoder")}
        return cls(path, file.model, file.added_tokens, steps)

    @cached_property
    def ids(self) -> dict[str, int]:
        """Of the vocabulary, without added tokens."""
        schema: Any = dict[str, int] | list[tuple[str, float]]
        vocabulary = _decode(self.path, self.model["vocab"], schema)
        return vocabulary if isinstance(vocabulary, dict) else {piece: at for at, (piece, _) in enumerate(vocabulary)}

    def step(self, name: str, kind: str) -> dict[str, Any] | None:
        """The step of that type, whether it stands alone or in a sequence."""
        outer = self.steps.get(name) or {}
        inner = next((value for value in outer.values() if isinstance(value, list)), [])
        return next((step for step in (outer, *inner) if isinstance(step, dict) and step.get("type") == kind), None)

    def rebuild(self, steps: dict[str, Any]) -> None:
        """Keeps the vocabulary, the merges and, if `steps` has none, the post-processor."""
        kept = ("vocab", "merges") if steps["model"]["type"] == "BPE" else ("vocab",)
        self.model = steps.pop("model") | {name: self.model.get(name, []) for name in kept}
        self.steps = {"normalizer": None, "post_processor": self.steps.get("post_processor")} | steps

    def json(self) -> str:
        """Without indentation, so that how the file was saved does not change the fingerprint."""
        whole = {"version": "1.0", "added_tokens": self.added, **self.steps, "model": self.model}
        return msgspec.json.format(msgspec.json.encode(whole), indent=-1).decode()


def _decode(path: Path, text: str | Raw, schema: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=schema)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is damaged: {error}") from None


def _older_model(folder: Path) -> dict[str, Any]:
    if (folder / "vocab.txt").exists():
        words = read_text(folder / "vocab.txt").removesuffix("\n").split("\n")
        return {"vocab": Raw(msgspec.json.encode({word.rstrip(): at for at, word in enumerate(words)}))}
    if (folder / "vocab.json").exists():
        lines = read_text(folder / "merges.txt").split("\n")
        merges = [line for line in lines if line and not line.startswith("#version")]
        return {"vocab": Raw(msgspec.json.encode(read_json(folder / "vocab.json"))), "merges": merges}
    raise SetupError(
        f"{folder} has no tokenizer.json, and Baton reads neither tokenizer.model nor tekken.json. In transformers,"
        " AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER) writes one from those"
    )
