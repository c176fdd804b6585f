"""Finds and reads models: safetensors (plain or GPTQ) and GGUF, from a folder, a file or the hub.

Front ends only need `read_text_files`, so nothing here imports numpy until weights are asked for.
"""

from typing import TYPE_CHECKING

from baton.checkpoints.locate import Check, locate, locate_adapter
from baton.checkpoints.text_files import TextFiles, text_files_in

if TYPE_CHECKING:
    from baton.checkpoints.checkpoint import Checkpoint

__all__ = ["TextFiles", "locate_adapter", "open_checkpoint", "read_text_files"]


def open_checkpoint(model: str, check: Check | None = None) -> "Checkpoint":
    """`model` is a folder, a GGUF file, a hub name or `name:Q4_K_M`. Tensors are read when asked for.

    If weights must be downloaded, `check` is called first, and may refuse the model by its config.
    """
    path = locate(model, weights=True, check=check)
    if not path.is_dir():
        from baton.checkpoints.gguf import open_gguf

        return open_gguf(model, path)
    from baton.checkpoints.folder import open_folder

    return open_folder(model, path)


def read_text_files(model: str) -> TextFiles:
    """The tokenizer and chat template alone. Only a GGUF file's weights are downloaded for them."""
    path = locate(model, weights=False)
    if not path.is_dir():
        from baton.checkpoints.gguf import gguf_text_files

        return gguf_text_files(path)
    return text_files_in(path)
