"""`baton route --upstream`, as a real process in front of stand-ins for foreign servers."""

import asyncio
import contextlib
from types import SimpleNamespace

import aiohttp
import pytest
import pytest_asyncio

from tests.router.stand_ins import StandInUpstream, until
from tests.support.servers import Server, run_baton, running

pytestmark = pytest.mark.asyncio(loop_scope="module")
CHAT = "/v1/chat/completions"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def fleet():
    """One server has the model "solo", and two have "pair"."""
    async with contextlib.AsyncExitStack() as stack:
        upstreams = [await stack.enter_async_context(StandInUpstream(m).listening()) for m in ("solo", "pair", "pair")]
        flags = ["--max-conns", 1, "--queue", 8, "--queue-timeout", 3, "--api-key", "ours", "--upstream-key", "theirs"]
        urls = {"BATON_UPSTREAM": ",".join(upstream.url for upstream in upstreams)}
        server = stack.enter_context(running("route", *flags, env=urls, ready=None))
        await asyncio.to_thread(server.wait_until, lambda: Server.healthy(server))
        http = await stack.enter_async_context(
            aiohttp.ClientSession(server.url, headers={"Authorization": "Bearer ours"})
        )
        yield SimpleNamespace(server=server, http=http, solo=upstreams[0], pair=upstreams[1:])


async def stream(fleet, user: str, model: str = "solo") -> tuple[aiohttp.ClientResponse, bytes]:
    async with fleet.http.post(CHAT, json={"model": model, "stream": True, "user": user}) as response:
        return response, await response.read()


async def wait_for_state(fleet, condition) -> None:
    async with asyncio.timeout(60):
        while not condition(await (await fleet.http.get("/fleet")).json()):
            await asyncio.sleep(0.002)


async def all_in_service(fleet) -> None:
    await wait_for_state(fleet, lambda state: all(e["state"] == "up" and not e["permits"] for e in state["engines"]))


async def test_one_stream_at_a_time_in_order_with_every_byte_kept(fleet):
    await all_in_service(fleet)
    fleet.solo.open.clear()
    replies = [asyncio.create_task(stream(fleet, "0"))]
    await until(lambda: fleet.solo.running)
    for index in range(1, 9):
        replies.append(asyncio.create_task(stream(fleet, str(index))))
        await wait_for_state(fleet, lambda state: state["queued"] == len(replies) - 1)
    refused, _ = await stream(fleet, "one too many")
    fleet.solo.open.set()

    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    for index, (response, body) in enumerate(await asyncio.gather(*replies)):
        assert body == StandInUpstream.stream_of(str(index))
        assert response.headers["x-baton-engine"] == f"127.0.0.1:{fleet.solo.port}"
    assert (fleet.solo.users[-9:], fleet.solo.most_running) == (list("012345678"), 1)


async def test_a_wait_times_out_and_a_client_that_leaves_frees_its_permit(fleet):
    fleet.solo.open.clear()
    holder = asyncio.create_task(stream(fleet, "holder"))
    await until(lambda: fleet.solo.running)
    late, body = await stream(fleet, "late")
    assert (late.status, late.headers["retry-after"], b"--queue-timeout" in body) == (503, "1", True)
    holder.cancel()
    await until(lambda: not fleet.solo.running)
    fleet.solo.open.set()
    assert (await stream(fleet, "next"))[0].status == 200


async def test_requests_go_by_model_name_with_the_upstreams_own_key(fleet):
    await all_in_service(fleet)
    assert {card["id"] for card in (await (await fleet.http.get("/v1/models")).json())["data"]} == {"solo", "pair"}
    for model in ("solo", "pair"):
        response = await fleet.http.post("/v1/embeddings?x=1", json={"model": model, "status": 418})
        assert (response.status, await response.json()) == (418, {"path": "/v1/embeddings?x=1", "model": model})
    assert fleet.solo.seen[-1].headers["authorization"] == "Bearer theirs"
    response, body = await stream(fleet, "lost", model="neither")
    assert (response.status, b"solo, pair" in body) == (404, True)
    assert [(await fleet.http.get(f"/v1/models/{name}")).status for name in ("solo", "neither")] == [200, 404]


async def test_an_upstream_never_sees_our_key_and_its_usage_is_logged(fleet):
    body = {"model": "solo", "usage": {"prompt_tokens": 31, "completion_tokens": 17}}
    assert (await fleet.http.post(CHAT, json=body, headers={"x-api-key": "ours"})).status == 200
    assert "ours" not in str(dict(fleet.solo.seen[-1].headers))
    await until(lambda: "model=solo prompt_tokens=31 cached_tokens=0 tokens=17" in fleet.server.log)


async def test_a_retry_happens_only_before_the_first_byte(fleet):
    broken, sound = fleet.pair
    broken.hang_up, before = "before", len(broken.users)
    for user in "ab":
        await all_in_service(fleet)
        assert (await stream(fleet, user, "pair"))[1] == StandInUpstream.stream_of(user)
    assert len(broken.users) > before

    broken.hang_up = sound.hang_up = "after"
    _, body = await stream(fleet, "cut", "pair")
    assert body.startswith(StandInUpstream.stream_of("cut")[:25]) and b"broke off" in body
    assert (broken.users + sound.users).count("cut") == 1


@pytest.mark.parametrize(("flags", "cause"), [([], "--engine"), (["--engine", "ftp://x"], "not a server's URL")])
async def test_a_bad_command_line_is_one_line(flags, cause):
    result = run_baton("route", *flags, env={"BATON_CLUSTER_KEY": ""})
    assert result.returncode and cause in result.stderr and len(result.stderr.splitlines()) == 1
