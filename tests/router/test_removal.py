"""Work that began before an engine left the fleet still holds it, and must take it for lost."""

import asyncio
import contextlib

import pytest
from safetensors.numpy import save

from baton.request.commands import Command, GetStatus, ListTensors, Measured
from baton.request.errors import EngineLost
from baton.router import Router, RouterSettings
from baton.router.control.commands import refresh
from baton.router.control.updates import update_weights
from baton.router.links.local import LocalLink
from baton.wire import create_transport
from tests.router.fleets import KEY, name_of, serving
from tests.router.stand_ins import StandInLink, until
from tests.support.models import tiny_llama_arrays


async def join(router, server):
    router.add_engine(server.url)
    await until(lambda: any(e.name == name_of(server) and e.state == "up" for e in router.fleet.engines))
    return router.fleet.members[name_of(server)]


def remove(router, server):
    router.remove_engine(server.url)
    router.sources.adopt(router.plan.current.sources)
    assert name_of(server) not in router.fleet.members


async def pass_turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


@pytest.mark.parametrize("removal_first", [False, True])
async def test_calls_end_cleanly_in_whichever_turn_of_the_loop_it_leaves(single, removal_first):
    async def call(engine, turns):
        await pass_turns(turns)
        await refresh([engine, engine])  # the second waits for the first, as for a health check
        with contextlib.suppress(EngineLost):
            await engine.ask(ListTensors(""))

    async with Router(RouterSettings(cluster_key=KEY)) as router:
        for turns in range(25):
            engine = await join(router, single)
            calling = asyncio.create_task(call(engine, turns if removal_first else 0))
            await pass_turns(0 if removal_first else turns)
            remove(router, single)
            await asyncio.gather(calling, pass_turns(1))
            with pytest.raises(EngineLost, match="has left the fleet"):
                await engine.ask(ListTensors(""))


async def test_a_weight_update_goes_on_without_an_engine_that_leaves_during_its_upload():
    data = save(tiny_llama_arrays(1))

    async def upload():
        yield data[:100]
        remove(router, leaver)
        await pass_turns(10)
        yield data[100:]

    with serving(ready=None) as leaver, serving() as stayer:
        async with Router(RouterSettings(cluster_key=KEY)) as router:
            _, engine = await join(router, leaver), await join(router, stayer)
            assert (await update_weights(router.fleet, engine.model, upload(), 7, True)).weight_version == 7
        assert [server.call("/engine/status")[1]["weight_version"] for server in (leaver, stayer)] == [0, 7]


async def test_a_closed_link_to_a_local_engine_does_not_connect_again(tmp_path_factory):
    transport, address = create_transport(), f"ipc://{tmp_path_factory.mktemp('s')}/e"
    link, status = LocalLink("e", transport, address), await StandInLink().status()

    async def get_status():
        def answered():
            for peer, question in listener.receive(0):
                if isinstance(question, GetStatus):
                    listener.send(peer, [Measured(question.id, status)])
            return asking.done()

        asking = asyncio.create_task(link.call(GetStatus("")))
        await until(answered)
        return asking.result().status

    with transport.listen(address, Command) as listener:
        assert await get_status() == status
        await link.close()
        with pytest.raises(EngineLost):
            await get_status()
