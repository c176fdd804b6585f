"""The cache of packed weights: whatever its folder holds, a load gives the same matrices."""

import fcntl
import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from baton.backends.cpu import _core, matrices, weight_cache
from baton.backends.cpu.matrices import Matrices
from baton.checkpoints.weights import Quantized
from baton.request.errors import SetupError
from tests.support.blocks import random_blocks

MACHINE = _core.Machine(_core.instruction_sets()[0], 1)
RNG = np.random.default_rng(0)
X, FLOATS = RNG.standard_normal((3, 256), np.float32), RNG.standard_normal((4100, 256), np.float32)
HALVES = np.ones((9, 4), np.float16)
SHUFFLED = Quantized(4, RNG.integers(0, 16, (9, 256), np.uint8), HALVES, HALVES, RNG.integers(0, 4, 256, np.int32))
BLOCKS = random_blocks("Q6_K", 35, 256)


@pytest.fixture(autouse=True)
def packs(tmp_path, monkeypatch):
    """A list that grows with each matrix that is packed."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("BATON_WEIGHT_CACHE_GB", raising=False)
    monkeypatch.setattr(weight_cache, "SMALLEST_BYTES", 1000)
    monkeypatch.setattr(weight_cache, "_SPARE_BYTES", 0)
    calls, pack = [], matrices.pack
    monkeypatch.setattr(matrices, "pack", lambda *arguments: calls.append(1) or pack(*arguments))
    return calls


def make(loader, floats=FLOATS):
    return [loader.table(floats), loader.matrix([BLOCKS, SHUFFLED], FLOATS[:44, 0]), loader.matrix([floats[:5]])]


def load(content="abc", quantize="none", floats=FLOATS):
    loader = Matrices(MACHINE, quantize)
    with loader.cached("some/model", content):
        return make(loader, floats)


def products(made):
    outs = [np.empty((len(X), matrix.rows), np.float32) for matrix in made]
    for matrix, out in zip(made, outs, strict=True):
        matrix.multiply(MACHINE, X, out)
    return np.concatenate(outs, axis=1).tobytes()


EXPECTED = {quantize: products(make(Matrices(MACHINE, quantize))) for quantize in matrices.BITS}


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("quantize", matrices.BITS)
def test_the_second_load_packs_nothing_and_both_use_the_file(packs, quantize):
    for _ in range(2):
        made = load(quantize=quantize)
        (entry,) = weight_cache.entries()
        assert (products(made), len(packs)) == (EXPECTED[quantize], 3)
        assert is_mapped(entry.path)
        del made
        assert not is_mapped(entry.path)
    assert (entry.model, entry.content_hash, entry.quantize) == ("some/model", "abc", quantize)


def test_other_content_quantization_or_code_is_a_miss(packs, monkeypatch):
    load()
    assert products(load("other", floats=-FLOATS)) != EXPECTED["none"]
    assert products(load(quantize="int8")) == EXPECTED["int8"]
    monkeypatch.setattr(matrices, "_recipe", lambda: "a later release")
    load()
    load()
    assert (len(packs), len(weight_cache.entries())) == (12, 3)


def test_a_load_that_asks_for_other_matrices_gets_those():
    load()
    assert products(load(floats=FLOATS[:99])) == products(make(Matrices(MACHINE, "none"), FLOATS[:99]))


def test_a_damaged_entry_is_packed_and_written_again(packs):
    load(floats=(small := FLOATS[:16]))
    (entry,) = weight_cache.entries()
    whole, expected, rng = entry.path.read_bytes(), products(load(floats=small)), np.random.default_rng(1)
    versions = [whole[:size] for size in (0, 5, 24, 100, 4096, len(whole) - 64)] + [bytes(len(whole))]
    for at in [*range(0, 64, 3), *rng.integers(4096, len(whole) - 64, 20)]:
        versions.append(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
    for damaged in versions:
        entry.path.write_bytes(damaged)
        assert len(weight_cache.entries()) == 1
        packs.clear()
        assert (products(load(floats=small)), len(packs)) == (expected, 3)
        assert entry.path.read_bytes() == whole


def test_the_folder_may_be_deleted_under_a_running_engine():
    made = load()
    shutil.rmtree(weight_cache.folder())
    assert products(made) == products(load()) == EXPECTED["none"]


def test_a_folder_that_cannot_be_made_costs_only_time(tmp_path, caplog):
    (tmp_path / "baton").write_text("a file in the folder's place")
    assert products(load()) == EXPECTED["none"]
    assert "are not cached" in caplog.text


def test_a_write_that_fails_halfway_leaves_nothing(caplog):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20, limits[1]))
    try:
        made = load()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert products(made) == EXPECTED["none"]
    assert "too large" in caplog.text
    assert [path.name for path in weight_cache.folder().iterdir()] == ["lock"]


def test_a_nearly_full_disk_is_left_alone(monkeypatch, caplog):
    load("kept")
    monkeypatch.setattr(weight_cache, "_SPARE_BYTES", 1 << 60)
    assert products(load()) == EXPECTED["none"]
    assert "nearly full" in caplog.text
    assert [entry.content_hash for entry in weight_cache.entries()] == ["kept"]


def test_the_entry_that_was_used_longest_ago_makes_room(monkeypatch):
    monkeypatch.setenv("BATON_WEIGHT_CACHE_GB", "0.01")  # two entries
    for age, content in enumerate("ab"):
        load(content)
        os.utime(weight_cache.entries()[-1].path, (age, age))
    load("a")
    load("c")
    assert {entry.content_hash for entry in weight_cache.entries()} == {"a", "c"}


def test_what_is_not_kept(monkeypatch):
    make(Matrices(MACHINE, "none"))  # as a weight update is loaded
    with pytest.raises(KeyError), (loader := Matrices(MACHINE, "none")).cached("model", "abc"):
        make(loader)
        raise KeyError
    for limit in ("0", "0.001"):
        monkeypatch.setenv("BATON_WEIGHT_CACHE_GB", limit)
        assert products(load()) == EXPECTED["none"]
    monkeypatch.delenv("BATON_WEIGHT_CACHE_GB")
    monkeypatch.setattr(weight_cache, "SMALLEST_BYTES", 32 << 20)
    load()
    assert weight_cache.entries() == []


@pytest.mark.parametrize("limit", ["lots", "-1", "nan", "inf", "10GB"])
def test_a_bad_limit_is_named(monkeypatch, limit):
    monkeypatch.setenv("BATON_WEIGHT_CACHE_GB", limit)
    with pytest.raises(SetupError, match="BATON_WEIGHT_CACHE_GB"):
        load()


def test_loads_that_start_together_share_one_file():
    with ThreadPoolExecutor(3) as threads:
        loaded = list(threads.map(lambda _: load(), range(3)))
    assert {products(made) for made in loaded} == {EXPECTED["none"]}
    (entry,) = weight_cache.entries()
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(weight_cache.folder()) in line]
    assert [int(line.split()[4]) for line in lines] == 3 * [entry.path.stat().st_ino]


def test_a_stuck_writer_is_not_waited_for_without_end(monkeypatch):
    monkeypatch.setattr(weight_cache, "_LOCK_SECONDS", 0)
    weight_cache.folder().mkdir(parents=True)
    with (weight_cache.folder() / "lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert products(load()) == EXPECTED["none"]
    assert weight_cache.entries() == []
