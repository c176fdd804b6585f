"""How many tokens a second one `baton route` process carries, over 64 stand-in engines that compute nothing.

python benchmarks/router_ceiling.py

512 clients stream completions. The engines send one token a stream each step, and step ever faster,
until the router delivers less than is offered.
"""

import asyncio
import sys
import time
from functools import partial
from pathlib import Path

import msgspec
import psutil
import uvloop

sys.path.insert(0, str(Path(__file__).parents[1]))
from baton.checkpoints import read_text_files
from baton.request.commands import EngineInfo, EngineStatus
from baton.request.events import Started, Tokens
from baton.text.tokenizer import Tokenizer
from tests.support.models import SMOLLM
from tests.support.servers import Server, running

ENGINES, CLIENTS, SECONDS = 64, 512, 2.5
RATES = (5_000, 10_000, 15_000, 20_000, 30_000, 60_000)
WORD = " river"  # clients count it


def chunk(event: object) -> bytes:
    line = msgspec.json.encode(event) + b"\n"
    return b"%x\r\n%b\r\n" % (len(line), line)


class StandIn(asyncio.Protocol):
    """One connection to a stand-in engine."""

    def __init__(self, replies: dict[bytes, bytes], streams: list[asyncio.Transport]) -> None:
        self.replies, self.streams = replies, streams

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if data.startswith(b"GET"):
            body = self.replies.get(data.split()[1], b"[]")  # an empty list of models stands for the only one
            self.transport.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        elif data.startswith(b"POST"):
            head = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
            self.transport.write(head + chunk(Started("", "", "f", 0, 0)))
            self.streams.append(self.transport)


class Client(asyncio.Protocol):
    tokens = events = 0

    def connection_made(self, transport: asyncio.Transport) -> None:
        body = b'{"prompt": [1, 2, 3], "max_tokens": 100000, "stream": true}'
        transport.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))

    def data_received(self, data: bytes) -> None:
        Client.tokens += data.count(WORD.encode())
        Client.events += data.count(b"data: ")


async def offer(rate: int, streams: list[asyncio.Transport], token: bytes, router: psutil.Process) -> None:
    Client.tokens = Client.events = sent = 0
    start, cpu = time.perf_counter(), sum(router.cpu_times()[:2])
    while (elapsed := time.perf_counter() - start) < SECONDS:
        for _ in range(min(int(elapsed * rate) - sent, CLIENTS)):
            streams[sent % CLIENTS].write(token)
            sent += 1
        await asyncio.sleep(0.001)
    busy = (sum(router.cpu_times()[:2]) - cpu) / elapsed
    print(
        f"offered {sent / elapsed:,.0f}, delivered {Client.tokens / elapsed:,.0f} tokens/s; "
        f"{Client.tokens / Client.events:.2f} tokens an event; router at {busy:.0%} of a core"
    )
    await asyncio.sleep(0.3)


async def main() -> None:
    loop, files, streams = asyncio.get_running_loop(), read_text_files(SMOLLM), []
    tokenizer = Tokenizer(files)
    (word,) = tokenizer.encode(WORD)
    info = EngineInfo(
        name="", model="stand-in", role="both", fingerprint="f", weight_version=0, backend="none", context=1 << 20,
        kv_tokens=1 << 20, vocab_size=tokenizer.vocab_size, eos_token_ids=[], files=files,
    )  # fmt: skip
    status = dict.fromkeys(EngineStatus.__struct_fields__, 0) | {"state": "serving", "fingerprint": "f"}
    replies = {b"/engine/info": msgspec.json.encode(info), b"/engine/status": msgspec.json.encode(status)}
    engines = [await loop.create_server(partial(StandIn, replies, streams), "127.0.0.1", 0) for _ in range(ENGINES)]
    urls = ",".join(f"127.0.0.1:{engine.sockets[0].getsockname()[1]}" for engine in engines)
    with running("route", "--engine", urls, ready=None) as server:
        await asyncio.to_thread(server.wait_until, lambda: Server.healthy(server))
        await asyncio.to_thread(server.wait_until, lambda: server.metric("baton_engine_up") == ENGINES)
        for _ in range(CLIENTS):
            await loop.create_connection(Client, "127.0.0.1", server.port)
        await asyncio.to_thread(server.wait_until, lambda: len(streams) == CLIENTS)
        for rate in RATES:
            await offer(rate, streams, chunk(Tokens("", [word])), psutil.Process(server.process.pid))


if __name__ == "__main__":
    uvloop.run(main())
