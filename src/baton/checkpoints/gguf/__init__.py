"""GGUF files, presented under the names and layouts of transformers."""

from functools import partial
from pathlib import Path

from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.gguf.config import config_of
from baton.checkpoints.gguf.header import read_header
from baton.checkpoints.gguf.tensors import tensors_of
from baton.checkpoints.gguf.vocabulary import text_files_of
from baton.checkpoints.text_files import TextFiles


def open_gguf(name: str, path: Path) -> Checkpoint:
    header = read_header(path)
    config = config_of(header)
    return Checkpoint(name, config, tensors_of(header, config), partial(text_files_of, header))


def gguf_text_files(path: Path) -> TextFiles:
    return text_files_of(read_header(path))
