"""Permits are exact, and go out fairly between clients, then by priority and arrival."""

import asyncio
import itertools
import random

import pytest

from baton.request.errors import NotFound, Overloaded, Unavailable
from baton.router.strategies import BUILT_IN
from tests.router.stand_ins import StandInLink, expected, request, router_over, tokens_of, until


async def test_waiting_requests_run_in_order_of_arrival_and_one_too_many_is_refused():
    link = StandInLink()
    link.open.clear()
    async with router_over(link, max_conns=1, queue=3) as router:
        replies = [asyncio.create_task(tokens_of(router.generate([request(name)]))) for name in "abcd"]
        with pytest.raises(Overloaded, match="--queue 3"):
            await tokens_of(router.generate([request("e")]))
        link.open.set()
        await asyncio.gather(*replies)
    assert (link.started, link.most_running) == (list("abcd"), 1)


async def test_a_request_that_waits_too_long_is_refused_but_a_choice_of_an_admitted_one_is_not():
    link = StandInLink()
    link.open.clear()
    async with router_over(link, max_conns=1, queue=1, queue_timeout=0.02) as router:
        three_choices = asyncio.create_task(tokens_of(router.generate([request(name) for name in "abc"])))
        for _ in range(2):
            with pytest.raises(Unavailable, match="--queue-timeout"):
                await tokens_of(router.generate([request("late")]))
        link.open.set()
        assert len(await three_choices) == 12


async def test_a_client_that_leaves_the_queue_frees_its_place():
    link = StandInLink()
    link.open.clear()
    async with router_over(link, max_conns=1, queue=1) as router:
        first, leaver = router.generate([request("first")]), router.generate([request("leaver")])
        await until(lambda: len(router.fleet.queue) == 1)
        leaver.close()
        await until(lambda: not len(router.fleet.queue))
        last = router.generate([request("last")])
        link.open.set()
        await asyncio.gather(tokens_of(first), tokens_of(last))
    assert link.started == ["first", "last"]


async def test_a_full_model_does_not_hold_up_another():
    busy, free = StandInLink(model="busy"), StandInLink(model="free")
    busy.open.clear()
    async with router_over(busy, free, max_conns=1) as router:
        held = [router.generate([request(index, model="busy")]) for index in range(3)]
        await tokens_of(router.generate([request("other", model="free")]))
        busy.open.set()
        await asyncio.gather(*map(tokens_of, held))
    assert (busy.started, free.started) == (["0", "1", "2"], ["other"])


@pytest.mark.parametrize("engines", [1, 2, 3])
@pytest.mark.parametrize("strategy", BUILT_IN)
async def test_random_arrivals_and_cancellations_never_pass_the_limit_or_deadlock(strategy, engines):
    rng, links = random.Random(f"{strategy}{engines}"), [StandInLink() for _ in range(engines)]
    limit = rng.randint(1, 2)

    async def client(router, index):
        for _ in range(rng.randrange(200)):
            await asyncio.sleep(0)
        asked = request(index, [rng.randrange(3)] * rng.choice([5, 300]), rng.randint(1, 8))
        generation = router.generate([asked])
        if index % 3:
            assert await tokens_of(generation) == expected(asked)
        for _ in range(rng.randrange(300)):
            await asyncio.sleep(0)
        generation.close()

    async with router_over(*links, max_conns=limit, strategy=strategy) as router:
        await asyncio.gather(*(client(router, index) for index in range(60)))
    assert max(link.most_running for link in links) == limit


async def test_clients_take_turns_and_priority_orders_each_ones_own_requests():
    link = StandInLink()
    link.open.clear()
    async with router_over(link, max_conns=1) as router:
        asked = [request("running", client="a"), *(request(f"a{n}", client="a", priority=-n) for n in (1, 2, 3))]
        asked += [request(f"b{n}", client="b", priority=5) for n in (1, 2)]
        generations = [router.generate([each]) for each in asked]
        await until(lambda: len(router.fleet.queue) == 5)
        link.open.set()
        await asyncio.gather(*map(tokens_of, generations))
    assert link.started == ["running", "b1", "a3", "b2", "a2", "a1"]


async def test_many_choices_of_one_client_do_not_go_before_all_of_another():
    link = StandInLink()
    link.open.clear()
    async with router_over(link, max_conns=1) as router:
        many = router.generate([request(f"a{n}", client="a") for n in range(20)])
        one = router.generate([request("b", client="b")])
        await until(lambda: len(router.fleet.queue) == 20)
        link.open.set()
        await asyncio.gather(tokens_of(many), tokens_of(one))
    assert link.started.index("b") <= 2


async def test_a_full_queue_refuses_the_client_that_fills_it():
    link = StandInLink()
    link.open.clear()
    async with router_over(link, max_conns=1, queue=3) as router:
        *kept, last = [router.generate([request(f"a{n}", client="a")]) for n in range(4)]
        other = router.generate([request("b", client="b")])
        with pytest.raises(Overloaded):
            await tokens_of(last)
        link.open.set()
        await asyncio.gather(*map(tokens_of, [*kept, other]))
    assert sorted(link.started) == ["a0", "a1", "a2", "b"]


async def test_a_request_goes_only_to_an_engine_with_its_adapter_and_holds_no_other_up():
    plain, tuned = StandInLink(), StandInLink(adapters={"poet": "f2"})
    tuned.open.clear()
    async with router_over(plain, tuned, max_conns=1) as router:
        poems = [router.generate([request(f"poem{n}", adapter="poet")]) for n in range(3)]
        await tokens_of(router.generate([request("prose")]))
        with pytest.raises(NotFound, match="painter"):
            await tokens_of(router.generate([request("picture", adapter="painter")]))
        tuned.open.set()
        await asyncio.gather(*map(tokens_of, poems))
    assert (plain.started, tuned.started) == (["prose"], ["poem0", "poem1", "poem2"])


async def test_many_choices_start_in_order_over_several_turns_of_the_loop():
    link, counts = StandInLink(), [0]
    async with router_over(link) as router:
        generation = router.generate([request(n, [n] * 1500) for n in range(200)])
        while counts[-1] < 200:
            await asyncio.sleep(0)
            counts.append(len(link.started))
        assert len(await tokens_of(generation)) == 800
    assert link.started == list(map(str, range(200)))
    assert max(later - earlier for earlier, later in itertools.pairwise(counts)) == 16
