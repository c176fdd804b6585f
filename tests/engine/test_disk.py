"""Prefixes on disk give the same bits, and whatever is wrong with the files costs only time."""

import random
import resource
import shutil
import signal

import pytest
from msgspec.structs import replace

from baton.request.commands import Cancel
from baton.request.errors import SetupError
from tests.engine.harness import prompt_of, request_of
from tests.engine.test_layer_kinds import model  # noqa: F401
from tests.support.models import tiny_llama

REQUEST = request_of(prompt_of(300), 10)
PAGE_FILE = 16 * 512 + 16


def visit(start, folder, *requests, **settings):
    """The last answer of an engine that starts, serves and stops, and how much of its prompt was cached."""
    engine = start(kv_disk=str(folder), **settings)
    answers = [engine.run(request) for request in requests or [REQUEST]]
    engine.stop()
    engine.engine.audit()
    return answers[-1], answers[-1].starts[0].cached_tokens


def files(folder):
    return sorted((path for path in folder.rglob("*") if path.is_file()), key=lambda path: -path.stat().st_mtime_ns)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_prefix_outlives_a_restart_and_is_private(start, tmp_path, backend):
    expected, cached = visit(start, tmp_path, backend=backend)
    assert (cached, visit(start, tmp_path, backend=backend)) == (0, (expected, 288))
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o700, 0o600}


def test_states_come_back_too(start, tmp_path, model):  # noqa: F811
    expected, _ = visit(start, tmp_path, model=model)
    assert visit(start, tmp_path, model=model) == (expected, 288)
    max(files(tmp_path), key=lambda path: path.stat().st_size).write_bytes(b"torn")
    assert visit(start, tmp_path, model=model) == (expected, 0)


def test_a_prefix_outlives_eviction_and_several_who_want_it_read_it_once(start, tmp_path):
    engine = start(kv_disk=str(tmp_path), kv_tokens=400)
    expected = engine.run(REQUEST)
    for seed in (1, 2):
        engine.until(lambda: not engine.turn() and not engine.status.pages_in_use)
        engine.run(request_of(prompt_of(390, seed), 1))
    engine.until(lambda: not engine.turn() and not engine.status.pages_in_use)
    cancelled, *answers = engine.submit(REQUEST, REQUEST, REQUEST)
    engine.tell(Cancel(engine.id_of(cancelled)))
    assert engine.finish(answers) == [expected] * 2
    assert engine.status.restored_tokens == 288


def test_another_salt_or_model_finds_nothing(start, tmp_path):
    visit(start, tmp_path)
    assert visit(start, tmp_path, replace(REQUEST, cache_salt="mine"))[1] == 0
    assert visit(start, tmp_path, model=tiny_llama(1))[1] == 0
    assert visit(start, tmp_path, quantize="int8")[1] == 0


@pytest.mark.parametrize("seed", range(12))
def test_a_torn_damaged_or_foreign_file_is_a_miss_and_is_written_again(start, tmp_path, seed):
    expected, _ = visit(start, tmp_path)
    rng, pages = random.Random(seed), files(tmp_path)
    page = rng.randrange(5, 18)
    data, at = bytearray(pages[page].read_bytes()), rng.randrange(PAGE_FILE)
    flipped = data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    pages[page].write_bytes(
        [data[:at], flipped, data + b"\0", pages[0].read_bytes(), b"", rng.randbytes(len(data))][seed % 6]
    )
    assert visit(start, tmp_path) == (expected, 16 * page)
    assert visit(start, tmp_path) == (expected, 288)


def test_the_size_is_bounded_and_the_oldest_goes_first_and_from_its_end(start, tmp_path):
    limit, newer = 30 * PAGE_FILE, request_of(prompt_of(300, 1), 1)
    expected, _ = visit(start, tmp_path, kv_disk_bytes=limit)
    (notes := next(tmp_path.iterdir()) / "notes.txt").write_text("not ours")
    visit(start, tmp_path, newer, kv_disk_bytes=limit)
    assert notes.exists()
    assert sum(path.stat().st_size for path in files(tmp_path)) <= limit + 8
    assert visit(start, tmp_path, newer, kv_disk_bytes=limit)[1] == 288
    answer, cached = visit(start, tmp_path, kv_disk_bytes=limit)
    assert (answer, 128 <= cached < 288) == (expected, True)


def test_a_full_disk_or_a_removed_folder_costs_only_time(start, tmp_path, caplog):
    expected, engine = start().run(REQUEST), start(kv_disk=str(tmp_path / "kv"))
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (PAGE_FILE // 2, limits[1]))
    try:
        answer = engine.run(REQUEST)
        engine.until(lambda: not engine.turn() and not engine.status.pages_in_use)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (answer, files(tmp_path), caplog.text.count("cannot be written")) == (expected, [], 1)
    shutil.rmtree(tmp_path / "kv")
    assert engine.run(REQUEST) == expected
    engine.stop()
    assert visit(start, tmp_path / "kv") == (expected, 288)


def test_a_folder_that_cannot_be_made_is_named(start, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"--kv-disk cannot use .*file"):
        start(kv_disk=str(tmp_path / "file"))
