"""One client's guides cannot take an engine's time from the others."""

import json
from types import SimpleNamespace

import pytest

from baton.guides import GuideCompiler, budget
from baton.guides.rota import Owner, Rota
from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource
from tests.guides.support import byte_level

LETTERS = GuideSource("regex", "a+")
(A,) = byte_level().encode("a")


@pytest.fixture(scope="module")
def compiler():
    compiler = GuideCompiler(byte_level().files, byte_level().eos_ids, max_seconds=1.0)
    compiler.start(LETTERS).future.result(timeout=120)
    yield compiler
    compiler.close()


@pytest.fixture
def clock(monkeypatch):
    """Each mask takes `clock.mask` seconds, by both of the budget's clocks."""
    clock = SimpleNamespace(mask=0.015, now=0.0)

    def read():
        clock.now += clock.mask / 2
        return clock.now

    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=read, thread_time=lambda: clock.now * 2))
    return clock


def stepped(compiler, request_id, client=""):
    matcher = compiler.start(LETTERS, (), request_id, client).poll()
    matcher.advance(A)
    return matcher


def test_clients_take_turns_and_so_do_their_requests():
    rota = Rota()
    for client, request_id in [("x", "a-0"), ("x", "a-1"), ("x", "a-2"), ("x", "b-0"), ("y", "c-0"), ("y", "c-1")]:
        rota.put(Owner.of(client, request_id), request_id)
    assert [rota.take() for _ in range(6)] == ["a-0", "c-0", "b-0", "c-1", "a-1", "a-2"] and not rota


def test_a_step_computes_only_so_many_masks_and_a_latecomer_is_served_in_the_next(compiler, clock):
    compiler.new_step()
    siblings = [stepped(compiler, f"many-{number}") for number in range(256)]
    other = stepped(compiler, "other-0")
    first = sum(matcher.ready() for matcher in siblings)
    assert 0 < first < 20 and not other.ready()
    compiler.new_step()
    assert other.ready() and first < sum(matcher.ready() for matcher in siblings) <= 2 * first
    for _ in range(256):
        compiler.new_step()
    assert all(matcher.ready() and matcher.allows(A) for matcher in siblings)


def test_the_choices_of_a_request_share_one_reserve(compiler, clock):
    clock.mask = 0.3
    siblings, other = [stepped(compiler, f"slow-{number}") for number in range(128)], stepped(compiler, "other-0")
    failures = 0
    for matcher in siblings:
        try:
            matcher.mask()
        except InvalidRequest as error:
            failures += "more than 20 ms a token" in error.message
    assert failures > 120 and clock.now < 2 and other.allows(A)


def test_a_quick_guide_overtakes_slow_ones(compiler):
    patterns = [{"allOf": [{"pattern": f"a{round}-{number}"} for number in range(20_000)]} for round in range(4)]
    slow = [compiler.start(GuideSource("json_schema", json.dumps(each)), (), "slow-0", "x") for each in patterns]
    assert compiler.start(GuideSource("regex", "b+"), (), "quick-0", "y").future.result(timeout=120).ready()
    assert not slow[-1].future.done()
    for pending in slow:
        pending.cancel()


def test_a_guide_goes_on_from_a_continued_message(compiler):
    source = GuideSource("regex", "aab", prefix=(A,))
    matcher = compiler.start(source, [A]).future.result(timeout=120)
    assert matcher.forced() == byte_level().encode("b")[0] and matcher.position == 1
    with pytest.raises(InvalidRequest, match="continued message"):
        compiler.start(GuideSource("regex", "b", prefix=(A,))).future.result(timeout=120)
