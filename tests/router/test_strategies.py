"""Where each strategy sends requests, and what becomes of a user's own that is faulty."""

import asyncio
import inspect

import pytest

from baton.request.errors import BatonError, SetupError
from baton.router import load_strategy
from baton.router.strategies import BUILT_IN
from tests.router.stand_ins import StandInLink, request, router_over, tokens_of, until


async def where(router, prompt=None) -> list[str]:
    generation = router.generate([request("r", prompt)])
    await tokens_of(generation)
    return generation.engines


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_strategy_is_short(name):
    assert len(inspect.getsourcelines(BUILT_IN[name])[0]) <= 30


@pytest.mark.parametrize(("strategy", "counts"), [("least-conn", [1, 3, 3]), ("round-robin", [3, 2, 2])])
async def test_only_least_conn_avoids_a_busy_engine(strategy, counts):
    links = [StandInLink() for _ in range(3)]
    async with router_over(*links, strategy=strategy) as router:
        links[0].open.clear()
        generations = [router.generate([request("long")])]
        for index in range(6):
            generations.append(router.generate([request(index)]))
            await until(lambda: generations[-1].engines and not links[1].running and not links[2].running)
        links[0].open.set()
        await asyncio.gather(*map(tokens_of, generations))
    assert [len(link.started) for link in links] == counts


async def test_cache_aware_follows_prefixes_and_ignores_a_common_opening():
    async with router_over(StandInLink(), StandInLink(), strategy="cache-aware") as router:
        prompts = [[7] * 32 + [topic] * 300 for topic in range(4)]
        homes = [await where(router, prompt) for prompt in prompts]
        assert homes == [["e0"], ["e1"], ["e0"], ["e1"]]
        for index in (3, 3, 1, 0, 0, 2):
            assert await where(router, [*prompts[index], 900 + index]) == homes[index]


async def test_cache_aware_copies_a_hot_prefix_once_and_spreads_the_load():
    links = [StandInLink(), StandInLink()]
    async with router_over(*links, strategy="cache-aware") as router:
        await where(router, [5] * 512)
        generations = []
        for link in links:
            link.open.clear()
        for index in range(12):
            generations.append(router.generate([request(index, [5] * 512 + [index])]))
            await until(lambda: sum(link.running for link in links) == len(generations))
        assert [link.running for link in links] == [6, 6]
        assert [link.sent for link in links] == [[(0, 512)], []]
        for generation in generations:
            generation.close()


@pytest.mark.parametrize(
    ("roles", "served_by"),
    [
        (["both"], ["e0"]),
        (["both", "both"], ["e0", "e1"]),
        (["decode", "prefill"], ["e1", "e0"]),
        (["both", "prefill"], ["e1", "e0"]),
        (["decode", "both"], ["e1", "e0"]),
        (["prefill"], ["e0"]),
    ],
)
async def test_disaggregated_follows_roles_and_assigns_missing_ones(roles, served_by):
    links = [StandInLink(role=role) for role in roles]
    async with router_over(*links, strategy="disaggregated", max_conns=1) as router:
        assert await where(router, [1] * 100) == served_by
    assert [sent for link in links for sent in link.sent] == [(0, 99)] * (len(roles) - 1)


@pytest.mark.parametrize(
    ("strategy", "roles", "shown"),
    [
        ("least-conn", ["both", "both"], ["both", "both"]),
        ("disaggregated", ["both"], ["both"]),
        ("disaggregated", ["both", "both", "both"], ["prefill", "decode", "decode"]),
        ("balanced", ["both", "prefill"], ["decode", "prefill"]),
    ],
)
async def test_the_fleets_state_shows_the_roles_that_a_strategy_assigned(strategy, roles, shown):
    links = [StandInLink(role=role) for role in roles]
    async with router_over(*links, StandInLink(model="other"), strategy=strategy) as router:
        assert [engine.role for engine in (await router.state()).engines] == [*shown, "both"]


async def test_balanced_leaves_the_decoder_its_share_and_short_or_cached_prompts():
    prefill, decode = StandInLink(), StandInLink()
    async with router_over(prefill, decode, strategy="balanced") as router:
        assert await where(router, [1] * 400) == ["e0", "e1"]
        assert await where(router, [1] * 400 + [2] * 30) == ["e1"]
        assert await where(router, [3] * 30) == ["e1"]
        assert await where(router, [1] * 400 + [4] * 100) == ["e0", "e1"]
    assert [end for _, end in prefill.sent] == [300, 475]


FAULTS = {
    "raise KeyError('oops')": "KeyError: 'oops'",
    "await pool.pick(cost=lambda engine: 1 / 0)": "ZeroDivisionError",
    "await pool.pick('decoder')": "asked for 'decoder'",
    "await engine.prep_recv(request, end=99)": "end is 99",
    "pool.release(engine)": "without a permit",
    "yield 'text'": "yielded a str",
    "return": "ended before the request had finished",
    "raise SystemExit(1)": "SystemExit",
    "import asyncio; raise asyncio.CancelledError": "CancelledError",
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_faulty_strategy_fails_one_request_and_leaks_nothing(fault, tmp_path):
    (tmp_path / "own.py").write_text(f"""
async def own(request, pool):
    engine = await pool.pick()
    lease = await engine.prep_recv(request)
    if request.prompt == [13]*3:
        {fault}
    async for event in engine.start_generate(request, lease):
        yield event
""")
    async with router_over(StandInLink(), strategy=f"{tmp_path}/own.py:own", max_conns=1) as router:
        before, faulty, after = (router.generate([request(first, [first] * 3)]) for first in (12, 13, 14))
        with pytest.raises(BatonError, match=FAULTS[fault]):
            await tokens_of(faulty)
        assert len(await tokens_of(before)) == len(await tokens_of(after)) == 4


@pytest.mark.parametrize(
    ("source", "spec", "cause"),
    [
        ("", "fastest", "give one of least-conn"),
        ("", "{}x.py:own", "does not exist"),
        ("", "{}:own", "does not define 'own'"),
        ("def own(:", "{}:own", "SyntaxError"),
        ("own = 3", "{}:own", "async generator"),
        ("async def own(request, pool): pass", "{}:own", "async generator"),
        ("def own(request, pool): yield", "{}:own", "async generator"),
        ("async def own(request): yield", "{}:own", "async generator"),
    ],
)
def test_an_unusable_strategy_is_refused_when_it_is_named(source, spec, cause, tmp_path):
    (tmp_path / "own.py").write_text(source)
    with pytest.raises(SetupError, match=cause):
        load_strategy(spec.format(tmp_path / "own.py"))


@pytest.mark.parametrize("namespace", [{"cache_salt": "other"}, {"adapter": "poet"}])
async def test_a_prefix_counts_as_cached_only_in_its_own_namespace(namespace):
    links = [StandInLink(adapters={"poet": "f2"}) for _ in range(2)]
    async with router_over(*links, strategy="cache-aware") as router:
        for name, fields in (("first", {}), ("again", {}), ("apart", namespace), ("apart again", namespace)):
            await tokens_of(router.generate([request(name, [7] * 200, **fields)]))
    assert [link.started for link in links] == [["first", "again"], ["apart", "apart again"]]


async def test_choices_share_one_hand_off_which_carries_their_namespace():
    prefill, decode = (StandInLink(adapters={"poet": "f2"}) for _ in range(2))
    prompt = [7] * 100
    async with router_over(prefill, decode, strategy="disaggregated") as router:
        await tokens_of(router.generate([request(n, prompt, adapter="poet", cache_salt="s") for n in range(8)]))
    moves = [(type(c).__name__, c.adapter, c.cache_salt) for c in decode.commands + prefill.commands]
    assert (moves, len(decode.started)) == ([("PrepRecv", "poet", "s"), ("RemoteSend", "poet", "s")], 8)


async def test_a_pooled_request_is_never_handed_off():
    links = [StandInLink(), StandInLink()]
    async with router_over(*links, strategy="disaggregated") as router:
        for name in "ab":
            await tokens_of(router.generate([request(name, [7] * 100, pooled=True)]))
    assert [(link.started, link.commands) for link in links] == [(["a"], []), (["b"], [])]
