import json
import socket
import threading
from collections import Counter

import pytest

from baton.cli.bench_report import Outcome, summarize
from baton.cli.client import TimedReply
from baton.cli.commands import build
from baton.request.errors import BatonError
from tests.cli.foreign import DONE, Refuse, delta, event, foreign_server
from tests.support.models import tiny_llama
from tests.support.servers import running


@pytest.fixture
def bench(capsys):
    def run(*arguments):
        status = build(["bench"])(["bench", *map(str, arguments)], standalone_mode=False)
        printed = capsys.readouterr().out
        return status or 0, json.loads(printed) if "--json" in arguments else printed

    return run


def two_words(body):
    return [delta(role="assistant"), b": a comment\n\n", delta(content="a"), delta(content="b"), delta("stop")]


def test_its_counts_are_the_servers_own(bench):
    with running("serve", tiny_llama(), "--threads", 1, "--api-key", "k") as server:
        flags = [f"{server.url}/v1/", "--api-key", "k", "--max-tokens", 20, "--prompt-tokens", 30]
        status, report = bench(*flags, "--concurrency", 3, "--requests", 7, "--json")
        assert (status, report["completed"], report["output_tokens"]) == (0, 7, 140)
        server.wait_until(lambda: server.metric("baton_generated_tokens_total") == 140 + 20)  # with the warm-up
        assert report["output_tokens_per_second"] == pytest.approx(140 / report["seconds"], rel=0.05)
        assert 0 < report["first_token_ms"]["p50"] < report["request_ms"]["max"] <= 1000 * report["seconds"] + 1

        status, table = bench(*flags, "--api", "chat", "--rate", 200, "--requests", 5)
        assert status == 0 and "5 of 5 requests completed" in table and "first token" in table
        with pytest.raises(BatonError, match=r"401 \(see --api-key\)"):
            bench(server.url)
        with pytest.raises(BatonError, match=r"answered 400: .*context"):
            bench(*flags, "--max-tokens", 9999)
        with pytest.raises(BatonError, match=r"TLS was not established: \[SSL"):
            bench(server.url.replace("http:", "https:"))


def test_the_figures_of_known_times():
    quick = TimedReply(sent=0, arrivals=[0.1, 0.11, 0.12], ended=0.12)
    slow = TimedReply(sent=1, arrivals=[1.3, 1.34], ended=1.34)
    quick.usage.completion_tokens, slow.usage.completion_tokens = 3, 5  # the slow one's chunks hold several tokens
    report = summarize(Outcome([quick, slow], Counter(lost=2), seconds=2))
    assert (report["output_tokens_per_second"], report["requests_per_second"], report["failed"]) == (4, 1, 2)
    assert report["first_token_ms"] == {"mean": 200, "p50": 200, "p90": 280, "p99": 298, "max": 300}
    assert (report["token_gap_ms"]["p50"], report["token_gap_ms"]["max"], report["per_token_ms"]["max"]) == (10, 40, 10)


def test_concurrency_is_reached_and_never_passed(bench):
    together, inside, counts = threading.Barrier(3, timeout=60), set(), []

    def script(body):
        inside.add(body["prompt"])
        together.wait()
        counts.append(len(inside))
        together.wait()
        inside.remove(body["prompt"])
        return two_words(body)

    with foreign_server(script) as (url, _):
        status, report = bench(url, "--concurrency", 3, "--requests", 9, "--warmup", 0, "--json")
    assert (status, counts) == (0, [3] * 9)
    assert (report["output_tokens"], report["tokens_counted_from"], report["prompt_tokens"]) == (18, "chunks", None)


def test_prompts_differ_after_their_shared_part_and_between_runs_without_a_seed(bench):
    with foreign_server(two_words) as (url, bodies):
        for seed in (["--seed", 1], ["--seed", 1], [], []):
            bench(url, "--requests", 2, "--warmup", 0, "--shared-tokens", 100, "--no-ignore-eos", *seed)
    prompts = [tuple(body["prompt"].split()) for body in bodies]
    assert prompts[:2] == prompts[2:4] and len(set(prompts)) == 6 and {len(prompt) for prompt in prompts} == {128}
    assert prompts[0][:100] == prompts[1][:100] and "ignore_eos" not in bodies[0]


def test_each_kind_of_failure_is_counted_and_adds_no_tokens(bench):
    whole, ended = delta(content="é" * 200_000), threading.Event()

    def script(body):
        if len(bodies) == 1:
            raise Refuse(429, "overloaded")
        yield from (whole[:1001], whole[1001:])
        if len(bodies) == 6:
            ended.wait(60)
        yield {2: event({"error": {"message": "engine lost"}}), 3: b"data: <p>\n\n", 4: b""}.get(len(bodies), DONE)

    with foreign_server(script) as (url, bodies):
        status, report = bench(url, "--requests", 5, "--warmup", 0, "--json")
        with pytest.raises(BatonError, match="timed out"):
            bench(url, "--model", "foreign", "--timeout", 0.1)
        ended.set()
    assert (status, report["completed"], report["failed"], report["output_tokens"]) == (1, 1, 4, 1)
    causes = ["429: No: overloaded", "engine lost", "not a completion chunk", "no complete event stream"]
    assert all(cause in message for cause, message in zip(causes, report["errors"], strict=True))


def test_a_run_in_which_nothing_completes_still_reports(bench):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        status, table = bench(f"127.0.0.1:{deaf.getsockname()[1]}", "--model", "m", "--warmup", 0)
    assert status == 1 and "0 of 16 requests" in table and "16 failed" in table and "connection refused" in table
