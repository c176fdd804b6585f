"""What routing gains and costs, on a real model at int8. Each comparison alternates its two sides in one run.

python benchmarks/routing.py [gaps] [prefixes] [hop] [failover] [transfer] [--model M]
"""

import argparse
import contextlib
import itertools
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from baton.checkpoints import open_checkpoint
from tests.support.models import SMOLLM
from tests.support.servers import Server, running

ENV, AUTH = {"BATON_CLUSTER_KEY": "benchmark"}, {"Authorization": "Bearer benchmark"}
rng = random.Random(0)


def ids(count: int) -> list[int]:
    return [rng.randrange(10, 500) for _ in range(count)]


def stream(server: Server, prompt: list[int], tokens: int, until: Callable[[int], object] = lambda n: 0) -> list[float]:
    """When each chunk came. It hangs up once `until(chunks so far)` is true."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0.7, "top_k": 40, "top_p": 0.95}
    times = []
    with server.open("/v1/completions", body | {"ignore_eos": True, "stream": True, "return_token_ids": True}) as reply:
        assert reply.status == 200, reply.read()
        for line in reply:
            if line.startswith(b"data: {"):
                assert b'"error"' not in line[:16], line
                times.append(time.perf_counter())
                if until(len(times)):
                    break
    return times


def between(times: list[float]) -> list[float]:
    return [1000 * (later - earlier) for earlier, later in itertools.pairwise(times)]


def throughput(server: Server, prompts: list[list[int]], clients: int, tokens: int) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        list(threads.map(lambda prompt: stream(server, prompt, tokens), prompts))
    return len(prompts) * tokens / (time.perf_counter() - start)


def control(server: Server, route: str, **body: object) -> None:
    status, reply = server.call(f"/control/{route}", body, AUTH)
    assert status == 200, reply


@contextlib.contextmanager
def serving(model: str, *flags: object) -> Iterator[Server]:
    with running("serve", model, "--quantize", "int8", *flags, env=ENV) as server:
        server.wait_until(lambda: "Baton is ready" in server.log)
        throughput(server, [ids(16) for _ in range(4)], 4, 4)
        yield server


def gaps(model: str) -> None:
    """Four streams run while six prompts of 1,024 tokens arrive, one after another."""
    with serving(model, "--engines", 2, "--threads", 1) as server, ThreadPoolExecutor(4) as threads:
        for strategy in ("least-conn", "disaggregated") * 2:
            control(server, "strategy", strategy=strategy)
            stop, flowing = threading.Event(), threading.Semaphore(0)

            def until(chunks: int, stop=stop, flowing=flowing) -> bool:
                return flowing.release() if chunks == 1 else stop.is_set()

            streams = [threads.submit(stream, server, ids(32), 3000, until) for _ in range(4)]
            for _ in streams:
                flowing.acquire()
            start = time.perf_counter()
            waits = [-time.perf_counter() + stream(server, ids(1024), 1)[0] for _ in range(6)]
            stop.set()
            seen = [gap for each in streams for gap in between([t for t in each.result() if t >= start])]
            cuts = statistics.quantiles(seen, n=100)
            first = f"long prompts' first token {statistics.median(waits):.2f} s"
            print(f"gaps, {strategy}: p50 {cuts[49]:.0f} ms, p99 {cuts[98]:.0f} ms of {len(seen)}; {first}")


def prefixes(model: str) -> None:
    """8 clients send 48 requests in random order: one of 8 prefixes of 1,024 tokens, 32 more, and 16 to generate."""
    for kv_tokens in (32768, 6144):  # room in each engine for all prefixes, then for five
        with serving(model, "--engines", 2, "--threads", 1, "--kv-tokens", kv_tokens) as server:
            order, speeds = rng.sample(list(range(8)) * 6, 48), []
            for strategy in ("round-robin", "cache-aware"):
                control(server, "strategy", strategy=strategy)
                shared, computed = [ids(1024) for _ in range(8)], server.metric("baton_computed_tokens_total")
                speeds.append(throughput(server, [shared[index] + ids(32) for index in order], 8, 16))
                computed = server.metric("baton_computed_tokens_total") - computed
                print(
                    f"prefixes, --kv-tokens {kv_tokens}, {strategy}: {speeds[-1]:.1f} tokens/s, {computed:.0f} computed"
                )
            print(f"prefixes, --kv-tokens {kv_tokens}: {speeds[1] / speeds[0]:.2f}x")


def hop(model: str) -> None:
    """16 clients, 128 tokens in and 96 out, straight to a server and through `baton route`."""
    with serving(model) as direct, running("route", "--engine", direct.url) as routed:
        stream(routed, ids(16), 4)
        router, ratios, cpu = psutil.Process(routed.process.pid), [], 0.0
        for turn in range(6):
            speeds, cpu = {}, cpu - sum(router.cpu_times()[:2])
            for server in (direct, routed)[:: 1 if turn % 2 else -1]:
                speeds[server.port] = throughput(server, [ids(128) for _ in range(16)], 16, 96)
            cpu += sum(router.cpu_times()[:2])
            ratios.append(speeds[direct.port] / speeds[routed.port])
            print(f"hop: direct {speeds[direct.port]:.0f}, routed {speeds[routed.port]:.0f} tokens/s")
        each = f"{1e6 * cpu / (6 * 16 * 96):.0f} us of the router's CPU a token"
        print(f"hop: adds {100 * (statistics.median(ratios) - 1):.1f}% (median), {each}")


def failover(model: str) -> None:
    """The longest gap in a stream whose engine is killed, drained or frozen after a prompt of 512 and 32 tokens."""
    with serving(model, "--engines", 2, "--threads", 1) as server:

        def engines() -> list[dict]:
            return server.call("/fleet")[1]["engines"]

        for fault in ("kill", "drain") * 3 + ("freeze",):
            server.wait_until(lambda: all(engine["state"] == "up" for engine in engines()))

            def inflict(fault: str = fault) -> None:
                name = next(engine["name"] for engine in engines() if engine["permits"])
                if fault == "drain":
                    control(server, "drain", engine=name)
                else:
                    getattr(server.workers()[name], "kill" if fault == "kill" else "suspend")()

            saboteur = threading.Thread(target=inflict)
            seen = between(stream(server, ids(512), 96, lambda n, thread=saboteur: n == 32 and thread.start()))
            saboteur.join()
            if fault == "drain":
                control(server, "resume")
            print(
                f"failover, {fault}: a pause of {max(seen):.0f} ms; the usual gap is {statistics.median(seen):.0f} ms"
            )


def transfer(model: str) -> None:
    """The KV of 2,048 cached tokens, from one server to another: the whole remote_send call."""
    config = open_checkpoint(model).config
    head = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    size = 2048 * config["num_hidden_layers"] * config["num_key_value_heads"] * head * 2 * 2
    prompt = ids(2049)

    def report(label: str, seconds: list[float]) -> None:
        middle = statistics.median(seconds)
        print(f"transfer, {label}: {size / 1e6:.0f} MB in {1000 * middle:.0f} ms, {size / middle / 1e9:.2f} GB/s")

    for label, flags in (("TCP, encrypted", []), ("TCP, --trusted-network", ["--trusted-network"])):
        with serving(model, *flags) as sender, serving(model, "--kv-tokens", 2560, *flags) as receiver:
            prompts, seconds = [prompt, prompt[::-1]], []  # each evicts the other from the receiver
            for each in prompts:
                stream(sender, each, 1)
            for each in prompts * 3:
                body = {"prompt": each, "user": "u", "end": 2048}
                lease = receiver.call("/microserving/prep_recv", body, AUTH)[1]
                body |= {"begin": lease["prefix_matched_length"], "kv_addr_info": lease["kv_append_metadata"]}
                start = time.perf_counter()
                assert sender.call("/microserving/remote_send", body, AUTH)[0] == 200
                seconds.append((time.perf_counter() - start) * 2048 / (2048 - body["begin"]))
                receiver.call("/microserving/release", body, AUTH)
            report(label, seconds)


if __name__ == "__main__":
    benchmarks = {run.__name__: run for run in (gaps, prefixes, hop, failover, transfer)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(benchmarks))
    parser.add_argument("--model", default=SMOLLM)
    arguments = parser.parse_args()
    for name in arguments.names:
        benchmarks[name](arguments.model)
