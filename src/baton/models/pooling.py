"""How a text's rows become one vector, as the files of sentence-transformers say."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from msgspec import Struct

from baton.backends.ops import Norm, Operation
from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.json_files import parse
from baton.models.exact_math import inverse_root
from baton.models.settings import Count
from baton.request.errors import SetupError

_OLDER_NAMES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "weightedmean_tokens": "weightedmean"}
_KNOWN_MODULES = ("Transformer", "Pooling", "Normalize", "LogitScore")


class _Module(Struct):
    type: str
    path: str = ""


class _Limits(Struct):
    max_seq_length: Count | None = None


@dataclass(frozen=True)
class Pooling:
    mode: str | None  # in sentence-transformers' words; None if the model has no such module
    normalized: bool
    scores: bool  # it is a reranker that compares two logits
    most_tokens: int | None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Pooling":
        files, name = checkpoint.modules, checkpoint.name
        listed = parse(files.get("modules.json", []), list[_Module], f"modules.json of {name}")
        modules = {module.type.rpartition(".")[2]: module for module in listed}
        if unknown := [kind for kind in modules if kind not in _KNOWN_MODULES]:
            raise SetupError(f"{name} has the sentence-transformers module {unknown[0]}, which is not supported")
        mode = None
        if "Pooling" in modules:
            path = str(PurePosixPath(modules["Pooling"].path, "config.json"))
            if path not in files:
                raise SetupError(f"{name} lacks {path}, which modules.json names")
            mode = _mode(parse(files[path], dict[str, Any], f"{path} of {name}"))
        limits = parse(files.get("sentence_bert_config.json", {}), _Limits, f"sentence_bert_config.json of {name}")
        return cls(mode, "Normalize" in modules, "LogitScore" in modules, limits.max_seq_length)

    def require_mode(self, name: str, *known: str) -> str:
        """The first is the default."""
        if (mode := self.mode or known[0]) not in known:
            raise SetupError(f"{name} pools by {mode}, which is not supported for it; known: {', '.join(known)}")
        return mode

    def finish(self, x: Operation) -> Operation:
        """A vector of length 1 is one whose root mean square is 1 / sqrt(width)."""
        return Norm(x, np.full(x.width, inverse_root(x.width), np.float32), 1e-30) if self.normalized else x

    def context(self, positions: int) -> int:
        return min(positions, self.most_tokens or positions)


def _mode(config: dict[str, Any]) -> str:
    if mode := config.get("pooling_mode"):
        return " and ".join(map(str, mode)) if isinstance(mode, list) else str(mode)
    chosen = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
    return " and ".join(_OLDER_NAMES.get(name, name) for name in chosen) or "mean"
