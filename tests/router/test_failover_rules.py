"""When a request goes on, where, and when the router gives up."""

import asyncio

import pytest

from baton.request.errors import EngineLost, InvalidRequest, Overloaded, Unavailable
from baton.router import Engine
from baton.router.dispatch.generation import MAX_ATTEMPTS, MAX_FRUITLESS_LOSSES
from tests.router.stand_ins import StandInLink, expected, request, router_over, tokens_of, until


def dies_at(link: StandInLink, position: int) -> StandInLink:
    def before_token(request, index):
        if index == position:
            link.alive = False
            raise EngineLost("it died")

    link.before_token = before_token
    return link


async def test_a_request_that_kills_every_engine_takes_only_a_few():
    links = [dies_at(StandInLink(), 2) for _ in range(6)]
    async with router_over(*links) as router:
        with pytest.raises(Unavailable, match="gave up after 3 attempts"):
            await tokens_of(router.generate([request("poison")]))
        assert sum(not link.alive for link in links) == MAX_FRUITLESS_LOSSES
        assert await tokens_of(router.generate([request("next", max_tokens=2)]))


async def test_progress_earns_more_attempts_but_not_without_end():
    links = [dies_at(StandInLink(), position + 1) for position in range(MAX_ATTEMPTS + 1)]
    async with router_over(*links) as router:
        with pytest.raises(Unavailable, match=f"gave up after {MAX_ATTEMPTS} attempts"):
            await tokens_of(router.generate([request("unlucky", max_tokens=50)]))
    assert not links[-1].started


async def test_it_goes_on_where_the_fingerprint_is_the_same():
    first, other, same = dies_at(StandInLink(), 2), StandInLink(fingerprint="other"), StandInLink()
    async with router_over(first, other, same) as router:
        generation = router.generate([request("a")])
        assert await tokens_of(generation) == expected(request("a"))
    assert generation.engines == ["e0", "e2"]


async def test_a_frozen_engine_is_left_and_returns_when_it_thaws():
    frozen, spare = StandInLink(), StandInLink()
    frozen.open.clear()
    async with router_over(frozen, spare, health_timeout=0.3) as router:
        generation = router.generate([request("a")])
        await until(lambda: frozen.running)
        frozen.frozen = True
        assert await tokens_of(generation) == expected(request("a"))
        assert "has not answered" in router.fleet.engines[0].trouble
        frozen.frozen = False
        await until(lambda: router.fleet.engines[0].state == "up")


async def test_in_an_outage_running_and_new_requests_wait_unless_another_router_sent_them():
    link = dies_at(StandInLink(), 2)
    async with router_over(link) as router:
        running = asyncio.create_task(tokens_of(router.generate([request("running")])))
        await until(lambda: not router.healthy)
        new = asyncio.create_task(tokens_of(router.generate([request("new")])))
        with pytest.raises(Unavailable, match=r"no engine is in service: it (died|is dead)"):
            await tokens_of(router.generate([request("routed")], patient=False))
        link.alive, link.before_token = True, lambda request, index: None
        assert await running == await new == expected(request("running"))


async def test_an_outage_that_outlasts_the_queue_timeout_is_named():
    async with router_over(link := StandInLink(), queue_timeout=0.05) as router:
        link.alive = False
        await until(lambda: not router.healthy)
        with pytest.raises(Unavailable, match=r"within 0.05 s \(--queue-timeout\): it is dead"):
            await tokens_of(router.generate([request("new")]))


async def test_a_moved_request_goes_before_those_that_came_later():
    doomed, spare = dies_at(StandInLink(), 1), StandInLink()
    doomed.open.clear()
    spare.open.clear()
    async with router_over(doomed, spare, max_conns=1) as router:
        generations = [router.generate([request(name)]) for name in ("moved", "running", "later")]
        doomed.open.set()
        await until(lambda: len(router.fleet.queue) == 2)
        spare.open.set()
        await asyncio.gather(*map(tokens_of, generations))
    assert spare.started == ["running", "moved", "later"]


@pytest.mark.parametrize("error", [InvalidRequest("bad"), Overloaded("full")])
async def test_one_choices_refusal_refuses_all_and_is_not_tried_again(error):
    class Refusing(StandInLink):
        async def generate(self, request, lease, needs):
            raise error
            yield

    willing = StandInLink()
    willing.open.clear()
    async with router_over(willing, Refusing()) as router:
        generation = router.generate([request("a"), request("b")])
        with pytest.raises(type(error)):
            await anext(generation)
        generation.close()
    assert willing.started == ["a"]


async def test_a_request_waits_for_an_engine_that_comes_back_under_another_address():
    async with router_over(StandInLink()) as router:
        router.fleet.remove(router.fleet.engines[0], replaced=True)
        assert list(router.models) == ["m"]
        waiting = router.generate([request("a")])
        await until(lambda: len(router.fleet.queue))
        router.fleet.add(Engine("new", StandInLink(), router.settings))
        assert await tokens_of(waiting) == expected(request("a"))
