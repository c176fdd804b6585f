"""`baton models`, over caches of its own."""

from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Type

from baton.backends.cpu import _core, weight_cache
from baton.checkpoints import open_checkpoint
from baton.cli import models
from baton.request.errors import SetupError
from tests.checkpoints.gguf_files import write_gguf
from tests.checkpoints.hub import files_of
from tests.support.models import tiny_llama
from tests.support.servers import run_baton


@pytest.fixture(autouse=True)
def published(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_cache, "SMALLEST_BYTES", 0)
    (tmp_path / "repo").mkdir()
    write_gguf(Path(tiny_llama()), tmp_path / "repo/tiny-Q4_K_M.gguf", Type.Q4_0)
    write_gguf(Path(tiny_llama()), tmp_path / "repo/tiny-Q8_0.gguf", Type.Q8_0, tensors_a_part=8)
    hub.publish("org/tiny-GGUF", files_of(tmp_path / "repo"))
    hub.publish("org/tiny", files_of(tiny_llama()))


def start(model):
    """Leaves an entry in the weight cache, as an engine does."""
    key = weight_cache.Key(open_checkpoint(model).content_hash, "none", "a recipe")
    weight_cache.store(_core.Machine(_core.instruction_sets()[0], 1), key, model, [])


def listed(capsys):
    capsys.readouterr()
    models.list_models()
    return [" ".join(line.split()[:-2]) for line in capsys.readouterr().out.splitlines()[1:-1]]


def test_the_command_pulls_and_lists_with_sizes():
    assert "with 0.9 MB of weights" in run_baton("models", "pull", "org/tiny").stdout
    rows = [line.split() for line in run_baton("models", "list").stdout.splitlines()]
    assert rows == [["MODEL", "KIND", "SIZE"], ["org/tiny", "download", "0.9", "MB"], ["total", "0.9", "MB"]]


def test_rm_takes_a_download_with_its_finished_weights_and_nothing_else(capsys, tmp_path):
    for model in ("org/tiny", "org/tiny-GGUF"):
        models.pull(model)
    start("hf.co/org/tiny-GGUF:q8_0")
    others = ["org/tiny download", "org/tiny-GGUF:Q4_K_M download"]
    assert listed(capsys) == ["hf.co/org/tiny-GGUF:q8_0 finished weights", *others, "org/tiny-GGUF:Q8_0 download"]
    models.rm("org/tiny-GGUF:Q8_0")
    assert listed(capsys) == others
    with pytest.raises(SetupError, match=r"has no Q8_0 file.*Q4_K_M"):
        models.rm("org/tiny-GGUF:Q8_0")
    for model in ("org/tiny", "org/tiny-GGUF"):
        models.rm(model)
    assert listed(capsys) == [] and not list((tmp_path / "hub").glob("models--*"))
    with pytest.raises(SetupError, match="nothing of org/tiny is in the caches"):
        models.rm("org/tiny")


def test_rm_leaves_a_users_own_file(capsys, tmp_path):
    own = tmp_path / "repo/tiny-Q4_K_M.gguf"
    start(str(own))
    assert listed(capsys) == [f"{own} finished weights"]
    models.rm(str(own))
    assert listed(capsys) == [] and own.exists()
