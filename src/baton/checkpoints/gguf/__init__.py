"""GGUF files, presented under the names and layouts of transformers."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.gguf.architectures import translate
from baton.checkpoints.gguf.header import Header, join_parts, read_header, read_header_in_steps
from baton.checkpoints.gguf.vocabulary import text_files_of
from baton.checkpoints.hub import Repository
from baton.checkpoints.locate import Check
from baton.checkpoints.text_files import TextFiles


def open_gguf(name: str, path: Path) -> Checkpoint:
    return _checkpoint(name, read_header(path))


def gguf_text_files(path: Path) -> TextFiles:
    return text_files_of(read_header(path))


def check_on_hub(repository: Repository, parts: Sequence[str], check: Check | None) -> None:
    """Raises for all that the headers show to be wrong, and downloads nothing else."""
    headers = [
        read_header_in_steps(Path(repository.name, part), partial(repository.read_start, part)) for part in parts
    ]
    checkpoint = _checkpoint(repository.name, join_parts(headers))
    if check:
        check(checkpoint)
    checkpoint.check_tokenizer()


def _checkpoint(name: str, header: Header) -> Checkpoint:
    translation = translate(header)
    return Checkpoint(name, translation.config, translation.tensors, partial(text_files_of, header))
