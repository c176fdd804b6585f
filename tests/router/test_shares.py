"""A large prompt, bias or guide crosses to an engine once for all the choices that have it."""

import asyncio
import random

import msgspec
import pytest

from baton.api.fleet.shares import ShareTable
from baton.request.commands import Command, Generate, GetStatus, Measured, Share, Unshare
from baton.request.errors import InvalidRequest
from baton.request.events import Tokens
from baton.request.generation import GuideSource, Request, Sampling
from baton.request.shares import with_shares
from baton.router.links.local import LocalLink
from baton.router.links.protocol import GenerateBody, ShareLost, share_key
from baton.wire import create_transport
from tests.router.stand_ins import StandInLink, until


async def test_each_part_is_sent_once_completes_its_requests_and_is_let_go(tmp_path_factory):
    bias, guide = dict.fromkeys(range(600), 1.0), GuideSource("regex", "a" * 600)
    prompts = [[token] * 600 for token in (1, 2)]
    requests = [
        Request(id=f"{p}-{n}", prompt=prompt, max_tokens=1, sampling=Sampling(seed=p, logit_bias=bias), guide=guide)
        for p, prompt in enumerate(prompts)
        for n in range(4)
    ]
    transport, address, got = create_transport(), f"ipc://{tmp_path_factory.mktemp('s')}/e", []
    link, status = LocalLink("e", transport, address), await StandInLink().status()

    async def generate(request):
        return [event async for event in link.generate(request, None, {})]

    def engine(kind: type, count: int) -> bool:
        got.extend(listener.receive(0))
        return sum(isinstance(item, kind) for _, item in got) == count

    with transport.listen(address, Command) as listener:
        connecting = asyncio.create_task(link.call(GetStatus("")))
        await until(lambda: engine(GetStatus, 1))
        peer, question = got[0]
        listener.send(peer, [Measured(question.id, status)])
        await connecting
        replies = asyncio.gather(*map(generate, requests))
        await until(lambda: engine(Generate, 8))
        listener.send(peer, [Tokens(request.id, [1], None, "length") for request in requests])
        await replies
        await until(lambda: engine(Unshare, 4))
        await link.close()
    shares = {item.id: item for _, item in got if isinstance(item, Share)}
    sent = [item for _, item in got if isinstance(item, Generate)]
    assert len(shares) == 4 and max(len(msgspec.msgpack.encode(each)) for each in sent) < 100
    assert [with_shares(each.request, map(shares.get, each.shares)) for each in sent] == requests


async def test_an_api_worker_that_lacks_a_share_asks_for_it_and_then_has_it_once():
    table, encoded = ShareTable(), msgspec.json.encode(Share("", prompt=[1, 2]))
    body = GenerateBody(Request(id="", prompt=[], max_tokens=1), shares=[share_key(encoded)])
    with pytest.raises(ShareLost):
        table.of(body)
    (first,) = table.of(msgspec.structs.replace(body, attached=[msgspec.Raw(encoded)]))
    assert first.prompt == [1, 2] and table.of(body)[0] is first


async def test_a_damaged_share_is_taken_or_refused_clearly():
    rng, table, refused = random.Random(0), ShareTable(), 0
    intact = msgspec.json.encode(Share("", [1], [2], {3: 0.5}, GuideSource("regex", "é")))
    for _ in range(2000):
        at = rng.randrange(len(intact))
        try:
            table.add(intact[:at] + rng.randbytes(rng.randrange(2)) + intact[at + rng.randrange(2) :])
        except InvalidRequest:
            refused += 1
    assert 0 < refused < 2000
