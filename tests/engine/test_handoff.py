"""KV between real engines, over real sockets."""

import contextlib
import random

import numpy as np
import pytest
from msgspec.structs import replace

from baton.engine.handoff import sender as sending
from baton.engine.handoff.chunk import Chunk, hash_tokens
from baton.request.commands import Cancel, Done, Drain, Pause, PrepRecv, Release, RemoteSend, Resume
from baton.request.errors import Conflict, Draining, InvalidRequest, NotFound, Overloaded, SetupError, Unavailable
from baton.request.events import Failed
from baton.wire import create_transport
from tests.engine.harness import prompt_of, request_of
from tests.support.models import tiny_llama
from tests.support.servers import wait_for

REQUEST = request_of(prompt_of(101))
TOKENS = REQUEST.prompt[:-1]


def reserve(engine, tokens=TOKENS, name="lease"):
    return engine.ask(PrepRecv, name, tokens).lease


@contextlib.contextmanager
def frozen(engine):
    """Its step loop and its receiving thread both stand still."""
    engine.fleet.remove(engine)
    with engine.engine.receiver._lock:
        yield
    engine.fleet.append(engine)


def assert_empty(*engines):
    for engine in engines:
        status = engine.status
        assert (status.pages_in_use, status.pages_cached, status.leases, status.running, status.waiting) == (0,) * 5


@pytest.mark.parametrize(
    "network",
    [None, {"cluster_key": "k"}, {"cluster_key": "k", "trusted_network": True, "advertise_host": "127.0.0.2"}],
    ids=["one command", "encrypted", "trusted"],
)
def test_a_split_request_equals_a_whole_one(start, network):
    prefill, decode = (start("a", **network), start("b", **network)) if network else (start(), start())
    prefill.ask(RemoteSend, TOKENS, 0, reserve(decode))
    assert (prefill.status.kv_sent_tokens, decode.status.kv_received_tokens, decode.status.pages_in_use) == (
        100,
        100,
        7,
    )
    assert decode.run(REQUEST, "lease") == start().run(REQUEST)
    assert decode.status.computed_tokens == REQUEST.max_tokens
    assert (decode.status.leases, decode.status.pages_in_use, prefill.status.pages_in_use) == (0, 0, 0)


@pytest.mark.parametrize("has", [1, 16, 37, 99, 100])
def test_only_what_the_receiver_lacks_is_sent(start, has):
    prefill, decode = start(), start()
    decode.run(request_of(TOKENS[:has], 1))
    lease = reserve(decode)
    assert (lease.begin, lease.end) == (has, 100)
    prefill.ask(RemoteSend, TOKENS, 0, lease)
    assert prefill.status.kv_sent_tokens == decode.status.kv_received_tokens == 100 - has
    assert decode.run(REQUEST, "lease") == start().run(REQUEST)


def test_a_lease_can_be_filled_in_parts_and_released_into_the_cache(start):
    first, second, decode = start(), start(), start()
    lease = reserve(decode)
    first.ask(RemoteSend, TOKENS[:41], 0, lease)
    second.ask(RemoteSend, TOKENS[:90], 30, lease)
    decode.ask(Release, "lease")
    answer = decode.run(REQUEST)
    assert (answer.starts[0].cached_tokens, decode.status.kv_received_tokens) == (90, 90)
    assert answer == start().run(REQUEST)


def test_sending_overlaps_the_prefill_and_a_broken_send_costs_only_time(start):
    prefill, decode = start(step_tokens=10), start()
    send = prefill.begin(RemoteSend, TOKENS, 0, reserve(decode))
    while not decode.engine.receiver.received_tokens:
        decode.turn()
        prefill.control.poll(thorough=True)
        if not prefill.engine.scheduler.computed_tokens:
            prefill.turn()
    prefill.tell(Cancel(send))
    with pytest.raises(Conflict, match="cancelled"):
        prefill.reply(send)
    assert prefill.status.computed_tokens < 50
    answer = decode.run(REQUEST, "lease")
    assert answer.starts[0].cached_tokens == 10
    assert answer == start().run(REQUEST)


def test_a_narrow_window_and_preempted_senders_deliver_all(start, monkeypatch):
    monkeypatch.setattr(sending, "CHUNK_BYTES", 5000)
    monkeypatch.setattr(sending, "WINDOW_CHUNKS", 3)
    prefill, decode = start(step_tokens=200), start()
    request = request_of(prompt_of(401, 1))
    send = prefill.begin(RemoteSend, request.prompt[:-1], 0, reserve(decode, request.prompt[:-1]))
    prefill.until(lambda: prefill.engine.scheduler.running)
    with frozen(decode):
        prefill.until(lambda: prefill.engine.sender.sent_tokens >= 9 + 7 + 9)
        prefill.turn()
        assert prefill.engine.sender.sent_tokens == 9 + 7 + 9
        prefill.engine.scheduler.preempt(prefill.engine.scheduler.running[0])
        prefill.engine.scheduler.pool.forget_cached()
    prefill.reply(send)
    assert prefill.status.computed_tokens == 2 * 400
    assert decode.status.kv_received_tokens == prefill.status.kv_sent_tokens == 400
    assert decode.run(request, "lease") == start().run(request)


def test_kv_moves_while_neither_step_loop_turns(start, monkeypatch):
    monkeypatch.setattr(sending, "CHUNK_BYTES", 1)
    prefill, decode = start(), start()
    prefill.begin(RemoteSend, TOKENS, 0, reserve(decode))
    prefill.until(lambda: prefill.engine.scheduler.computed_tokens == 100)
    prefill.control.poll(thorough=False)
    wait_for(lambda: decode.engine.receiver.received_tokens == 100)
    assert decode.run(REQUEST, "lease") == start().run(REQUEST)


def test_rows_whose_pages_were_taken_while_they_were_read_are_not_sent(start):
    prefill, decode = start(kv_tokens=112), start()
    send = prefill.begin(RemoteSend, TOKENS, 0, reserve(decode))
    with prefill.sender_held_in("read") as cache:
        prefill.engine.scheduler.preempt(prefill.engine.scheduler.running[0])
        prefill.engine.scheduler.pool.forget_cached()
        cache.write(range(7), 0, np.zeros((112, cache.token_bytes), np.uint8))
    prefill.reply(send)
    assert decode.run(REQUEST, "lease") == start().run(REQUEST)


def test_a_drained_request_moves_with_its_kv(start):
    old, new = start(), start()
    (begun,) = old.submit(REQUEST)
    old.until(lambda: len(begun.token_ids) == 9)
    old.ask(Drain)
    computed, tokens = old.status.computed_tokens, (REQUEST.prompt + begun.token_ids)[:-1]
    old.ask(RemoteSend, tokens, 0, reserve(new, tokens))
    rest, whole = new.run(replace(REQUEST, output=begun.token_ids), "lease"), start().run(REQUEST)
    assert (begun.token_ids + rest.token_ids, begun.logprobs + rest.logprobs) == (whole.token_ids, whole.logprobs)
    assert (old.status.computed_tokens, new.status.computed_tokens) == (computed, 11)


@pytest.mark.parametrize(
    ("tokens", "begin", "forged", "error", "says"),
    [
        (TOKENS, 0, {"secret": "guess é"}, NotFound, "no such lease"),
        (TOKENS, 0, {"name": "another"}, NotFound, "no such lease"),
        ([*TOKENS[:-1], 1], 0, {}, InvalidRequest, "token hash"),
        (TOKENS, 5, {}, InvalidRequest, r"range \[5, 100\)"),
        (TOKENS, -1, {}, InvalidRequest, "range"),
        (TOKENS, 101, {}, InvalidRequest, "range"),
        (REQUEST.prompt, 0, {}, InvalidRequest, "range"),
        (REQUEST.prompt, 0, {"end": 101}, InvalidRequest, "range"),
        (TOKENS, 0, {"addresses": []}, Unavailable, "BATON_CLUSTER_KEY"),
        (TOKENS, 0, {"addresses": ["tcp://no port"]}, Unavailable, "not an address"),
    ],
)
def test_a_refused_send_leaves_no_page_anywhere(start, tokens, begin, forged, error, says):
    prefill, decode = start(), start()
    with pytest.raises(error, match=says):
        prefill.ask(RemoteSend, tokens, begin, replace(reserve(decode), **forged))
    decode.ask(Release, "lease")
    assert_empty(prefill, decode)


@pytest.mark.parametrize("other", [{"model": tiny_llama(1)}, {"quantize": "int8"}], ids=["weights", "quantization"])
def test_another_fingerprint_is_refused_at_both_ends(start, other):
    prefill, decode = start(**other), start()
    lease = reserve(decode)
    for offered in (lease, replace(lease, fingerprint=prefill.engine.info.fingerprint)):
        with pytest.raises(Conflict, match="fingerprint"):
            prefill.ask(RemoteSend, TOKENS, 0, offered)
    decode.ask(Release, "lease")
    assert_empty(prefill, decode)


@pytest.mark.parametrize("trusted", [False, True])
def test_another_cluster_key_is_refused(start, trusted):
    prefill = start("a", cluster_key="one", trusted_network=trusted)
    decode = start("b", cluster_key="two", trusted_network=trusted)
    with pytest.raises(Unavailable, match="cluster key"):
        prefill.ask(RemoteSend, TOKENS, 0, reserve(decode))
    decode.ask(Release, "lease")
    assert_empty(prefill, decode)


def test_without_a_key_nothing_listens_on_the_network(start):
    assert [address[:6] for address in reserve(start()).addresses] == ["ipc://"]
    with pytest.raises(SetupError, match="advertise-host"):
        start(cluster_key="k", advertise_host="0.0.0.0")


def test_a_lease_expires(start):
    prefill, decode = start(), start(lease_seconds=0.01)
    lease = reserve(decode)
    decode.until(lambda: not decode.status.leases)
    with pytest.raises(NotFound, match="expired"):
        prefill.ask(RemoteSend, TOKENS, 0, lease)
    assert_empty(prefill, decode)


def test_a_send_that_waits_its_turn_renews_its_lease(start, monkeypatch):
    monkeypatch.setattr(sending, "RENEW_SECONDS", 0.0)
    prefill, decode = start(), start()
    prefill.submit(REQUEST)
    prefill.turn()
    prefill.ask(Pause, False)
    send = prefill.begin(RemoteSend, TOKENS, 0, reserve(decode))
    held = decode.engine.receiver.reservations["lease"]
    for _ in range(3):
        expires = held.expires
        prefill.until(lambda expires=expires: held.expires > expires)
    prefill.ask(Resume)
    prefill.reply(send)


def test_engines_whose_leases_block_each_others_sends_come_free(start, monkeypatch):
    monkeypatch.setattr(sending, "RENEW_SECONDS", 0.0)
    one, two = (start(kv_tokens=112, lease_seconds=0.2) for _ in range(2))
    other = prompt_of(100, 1)
    leases = reserve(two), reserve(one, other)
    sends = one.begin(RemoteSend, TOKENS, 0, leases[0]), two.begin(RemoteSend, other, 0, leases[1])
    one.until(lambda: one.replies[sends[0]] and two.replies[sends[1]])
    one.until(lambda: not one.status.pages_in_use and not two.status.pages_in_use)


@pytest.mark.parametrize("seed", range(4))
def test_random_transfers_cancellations_and_drains_change_no_answer(start, seed):
    rng, reference = random.Random(seed), start()
    engines = [start(kv_tokens=size, step_tokens=24, lease_seconds=0.2) for size in (160, 320)]
    generated = []
    for number in range(40):
        source, target = rng.sample(engines, 2)
        request = request_of(prompt_of(rng.randint(2, 90), rng.randrange(3)), rng.randint(1, 30), choice=number % 2)
        tokens, name = request.prompt[: rng.randint(0, len(request.prompt))], f"lease-{number}"
        with contextlib.suppress(Overloaded):
            send = source.begin(RemoteSend, tokens, 0, reserve(target, tokens, name))
            if rng.random() < 0.5:
                with contextlib.suppress(NotFound):  # the lease expired
                    source.reply(send)
            for _ in range(rng.randrange(6)):
                rng.choice(engines).turn()
            if rng.random() < 0.3:
                source.tell(Cancel(send))
        if rng.random() < 0.15:
            target.ask(Release, name)
        generated.append((request, *target.submit(request, lease=name)))
        if rng.random() < 0.1:
            source.ask(Drain)
            source.ask(Resume)
        for engine in engines:
            engine.turn()
            engine.engine.audit()
    reference.until(lambda: not any(engine.engine.jobs for engine in engines))
    for request, answer in generated:
        whole = reference.run(request)
        assert answer == whole or isinstance(answer.error, Draining)
        assert answer.logprobs == whole.logprobs[: len(answer.token_ids)]
    assert [(engine.status.pages_in_use, engine.status.leases) for engine in engines] == [(0, 0)] * 2
    assert sum(engine.status.kv_received_tokens for engine in engines) > 0


def test_rows_of_an_unfinished_or_malformed_send_are_not_kept(start):
    decode = start()
    lease = reserve(decode)
    proof = lease.name, lease.secret, lease.fingerprint, hash_tokens(TOKENS)
    good = np.zeros((40, 512), np.uint8)
    with create_transport().connect(lease.addresses[0], Done | Failed, timeout=60) as connection:
        shapes = [good, good[:, 1:], good.astype(np.float32), good[0], np.zeros((), np.uint8), np.tile(good, (3, 1))]
        connection.post([Chunk("send", *proof, 0, 100, rows) for rows in shapes])
        answers = []
        decode.until(lambda: answers.extend(connection.receive(0)) or len(answers) == len(shapes))
    assert [type(answer) for answer in answers] == [Done] + [Failed] * 5
    decode.ask(Release, "lease")
    assert_empty(decode)


def test_a_lease_is_declined_when_its_name_is_taken_or_room_is_short(start):
    decode = start(kv_tokens=256)
    reserve(decode)
    with pytest.raises(Conflict):
        reserve(decode)
    with pytest.raises(Overloaded):
        reserve(decode, prompt_of(150, 1), "large")
    waiting = decode.submit(request_of(prompt_of(200, 2)))
    with pytest.raises(Overloaded):
        reserve(decode, prompt_of(5, 1), "would starve the queue")
    decode.ask(Release, "lease")
    assert decode.finish(waiting)[0].finish == "length"


def test_a_frozen_or_dead_receiver_fails_the_send_and_a_restarted_one_works(start, monkeypatch):
    prefill, decode = start(), start(name="decode")
    lease = reserve(decode)
    with frozen(decode), monkeypatch.context() as patch, pytest.raises(Unavailable, match="has not answered"):
        patch.setattr(sending, "SILENCE_SECONDS", 0.05)
        prefill.ask(RemoteSend, TOKENS, 0, lease)
    prefill.ask(RemoteSend, TOKENS[:20], 0, lease)
    send = prefill.begin(RemoteSend, TOKENS, 20, lease)
    prefill.until(lambda: prefill.engine.scheduler.running)
    decode.stop()
    with pytest.raises(Unavailable, match="did not reach"):
        prefill.reply(send)
    assert prefill.status.pages_in_use == 0
    prefill.ask(RemoteSend, TOKENS, 0, reserve(start(name="decode")))
