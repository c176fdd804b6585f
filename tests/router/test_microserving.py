"""A hand-off driven over REST, as MLC-LLM's routers do it, and all that is refused on the way."""

import itertools

import pytest
from msgspec.structs import replace

from baton.api.fleet.microserving import lease_from_text, lease_to_text
from tests.router.fleets import AUTH, COMPLETIONS, Fleet, routed, serving

_firsts = itertools.count(200)


class HandOff:
    """A fresh prompt of 100 tokens, between the two servers of a fleet."""

    def __init__(self, fleet: Fleet) -> None:
        self.sender, self.receiver = fleet.servers.values()
        first = next(_firsts)
        self.body = {"prompt": [first, *range(10, 109)], "user": f"user-{first}", "seed": 1, "logprobs": 2}

    def call(self, verb: str, **fields: object):
        server = self.sender if verb == "remote_send" else self.receiver
        return server.call(f"/microserving/{verb}", self.body | fields, AUTH)

    def reserve(self, end: int = -1, **fields: object) -> dict[str, object]:
        """The fields for `remote_send`."""
        status, reply = self.call("prep_recv", end=end, **fields)
        assert status == 200, reply
        return {"begin": reply["prefix_matched_length"], "end": end, "kv_addr_info": reply["kv_append_metadata"]}

    def held(self) -> list[float]:
        figures = (
            "baton_kv_received_tokens_total",
            "baton_kv_pages_in_use",
            "baton_kv_pages_cached",
            "baton_kv_leases",
        )
        return [self.receiver.metric(name) for name in figures]


@pytest.fixture(scope="module")
def remote():
    """Fresh engines: in a cache that other tests have filled, a reservation would evict the pages that these count."""
    with routed(2) as fleet:
        yield fleet


@pytest.fixture
def hand_off(remote):
    remote.wait_until_idle()
    yield HandOff(remote)
    remote.wait_until_idle(timeout=25)


def test_only_what_the_receiver_lacks_is_sent_at_any_token_boundary(hand_off, single):
    received = hand_off.held()[0]
    for begin, end in ((0, 37), (37, -1)):
        send = hand_off.reserve(end)
        assert send["begin"] == begin
        assert hand_off.call("remote_send", recv_rank=0, **send) == (200, {})
        if end > 0:
            assert hand_off.call("release") == (200, {})
    status, reply = hand_off.call("start_generate", begin=-1)
    assert (status, reply["choices"]) == (200, single.call(COMPLETIONS, hand_off.body)[1]["choices"])
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == hand_off.held()[0] - received == 99


def test_what_never_arrived_is_computed(hand_off, single):
    hand_off.reserve()
    assert (
        hand_off.call("start_generate", begin=99)[1]["choices"] == single.call(COMPLETIONS, hand_off.body)[1]["choices"]
    )


def forged(send: dict, **fields: object) -> dict:
    return send | {"kv_addr_info": lease_to_text(replace(lease_from_text(send["kv_addr_info"]), **fields))}


@pytest.mark.parametrize(
    ("spoil", "status", "cause"),
    [
        (lambda send: send | {"prompt": [9] * 100}, 400, "token hash"),
        (lambda send: send | {"begin": 20}, 400, "range"),
        (lambda send: send | {"end": 100}, 400, "range"),
        (lambda send: send | {"begin": 60, "end": 50}, 400, "range"),
        (lambda send: send | {"end": 101}, 400, "end is 101"),
        (lambda send: send | {"kv_addr_info": "nonsense"}, 400, "kv_addr_info"),
        (lambda send: forged(send, fingerprint="other"), 409, "fingerprint"),
        (lambda send: forged(send, secret="guess"), 404, "no such lease"),
    ],
)
def test_a_wrong_send_is_refused_and_leaves_no_page(hand_off, spoil, status, cause):
    before = hand_off.held(), hand_off.sender.metric("baton_kv_pages_cached")
    got, reply = hand_off.call("remote_send", **spoil(hand_off.reserve()))
    hand_off.call("release")
    assert (got, cause in reply["error"]["message"]) == (status, True), reply
    assert (hand_off.held(), hand_off.sender.metric("baton_kv_pages_cached")) == before


def test_a_released_lease_takes_nothing_more(hand_off):
    before, send = hand_off.held(), hand_off.reserve()
    assert hand_off.held()[1] > 0
    hand_off.call("release")
    assert hand_off.call("remote_send", **send)[0] == 404
    assert hand_off.held() == before


def test_an_expired_lease_takes_nothing_more(hand_off):
    with serving("--lease-seconds", 0.05) as hand_off.receiver:
        send = hand_off.reserve()
        hand_off.receiver.wait_until(lambda: hand_off.held() == [0, 0, 0, 0])
        status, reply = hand_off.call("remote_send", **send)
        assert (status, "expired" in reply["error"]["message"], hand_off.held()) == (404, True, [0, 0, 0, 0])


def test_a_user_that_is_live_is_a_conflict(hand_off, remote):
    hand_off.reserve()
    assert hand_off.call("prep_recv", end=-1)[0] == 409
    long = hand_off.body | {"max_tokens": 3900, "ignore_eos": True, "stream": True}
    with hand_off.receiver.open("/microserving/start_generate", long, AUTH) as response:
        assert response.readline().startswith(b"data: ")
        assert hand_off.call("prep_recv", end=-1)[0] == hand_off.call("start_generate")[0] == 409


@pytest.mark.parametrize("verb", ["prep_recv", "remote_send", "start_generate", "release"])
def test_the_cluster_key_is_needed(hand_off, verb):
    before = hand_off.held()
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        assert hand_off.receiver.call(f"/microserving/{verb}", hand_off.body | {"end": -1}, headers)[0] == 401
    assert hand_off.held() == before


def test_calls_find_their_engine_whichever_api_worker_takes_them(local):
    local.wait_until_idle()
    for index in range(6):
        body = {"prompt": [next(_firsts), *range(10, 60)], "user": f"spread-{index}", "end": -1}
        assert local.front.call("/microserving/prep_recv", body, AUTH)[0] == 200
        assert local.front.call("/microserving/prep_recv", body, AUTH)[0] == 409
        assert local.front.call("/microserving/start_generate", body, AUTH)[0] == 200
        assert local.total("leases") == 0


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ({"prompt": []}, 400, "at least one token"),
        ({"prompt": [10**6]}, 400, "token id"),
        ({"prompt": [10**30]}, 400, "cannot encode"),
        ({"prompt": [5] * 10**5}, 400, "at most 4096"),
        ({"max_tokens": 10**6}, 400, "max_tokens"),
        ({"guide": {"kind": "regex", "text": "("}}, 400, "regex"),
        ({"model": "other"}, 404, "other"),
    ],
)
def test_a_bad_request_value_is_refused(remote, request_, status, cause):
    body = {"request": {"id": "x", "prompt": [5], "max_tokens": 2} | request_}
    got, reply = remote.front.call("/engine/generate", body)
    assert (got, cause in reply["error"]["message"]) == (status, True), reply
