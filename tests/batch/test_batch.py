"""`baton batch`: the real command on a real model, and its files and retries without one."""

import json
import random
import shutil
import signal
import subprocess
import tracemalloc
from pathlib import Path

import pytest

from baton.api.endpoint import Endpoint
from baton.batch import open_worklist, over_http, rows, run_job, senders
from baton.batch.rows import RowResponse
from baton.request.errors import Overloaded, SetupError, Unauthorized, Unavailable
from tests.api.harness import serving
from tests.support.models import tiny_llama
from tests.support.servers import BATON, free_port, run_baton, running, wait_for

FIXTURES = Path(__file__).parent / "fixtures"


def row(name, url="/v1/completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


async def echo(sent):
    body = json.loads(sent.body)
    return RowResponse(body.get("status", 200), "", body)


@pytest.fixture
def job(tmp_path):
    """Runs lines or bytes against `echo`, and gives the names of the rows that were sent."""

    async def run(content, sender=echo):
        sent = []
        (tmp_path / "in").write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        with open_worklist(tmp_path / "in", run.out) as worklist:
            await run_job(worklist, lambda each: sent.append(each.custom_id) or sender(each), 4)
        return sent

    run.out = tmp_path / "out"
    return run


def test_a_killed_job_resumes_to_a_servers_answers_with_each_row_once(tmp_path):
    source, out, served = tmp_path / "in", tmp_path / "out", tmp_path / "served"
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "seed": 1, "stream": True}
    lines = [row(f"r{n}", prompt=f"{n}", seed=n, max_tokens=40, ignore_eos=True) for n in range(200)]
    lines[3:3] = ["{broken", row("hot", prompt="a", temperature=9), row("chat", "/v1/chat/completions", **chat)]
    source.write_text("\n".join(lines))
    command = ["batch", source, out, "--model", tiny_llama(), "--threads", 1]
    with subprocess.Popen([*BATON, *map(str, command), "--concurrency", "1"]) as process:
        try:
            wait_for(lambda: out.exists() and out.read_bytes().count(b"\n") > 8)
        finally:
            process.send_signal(signal.SIGKILL)
    torn = out.read_bytes()[:-30]
    assert torn.count(b"\n") < 200
    out.write_bytes(torn)
    result = run_baton(*command)
    assert result.returncode == 0 and "203 of 203 rows" in result.stderr and "2 of all 203" in result.stderr
    assert out.read_bytes().startswith(torn.rpartition(b"\n")[0])
    with running("serve", tiny_llama(), "--threads", 1, "--api-key", "k") as server:
        assert run_baton("batch", source, served, "--url", f"{server.url}/v1", "--api-key", "k").returncode == 0

    def answers(path):
        assert len(read(path)) == 203
        return {line["custom_id"]: line["error"] or line["response"]["body"]["choices"] for line in read(path)}

    assert answers(out) == answers(served) and len(answers(out)) == 203
    assert answers(out)[None]["message"].startswith("Line 4: the line is not valid JSON")
    assert answers(out)["hot"]["message"].startswith("Line 5: `temperature`")


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"), ("utf-8", " \n\n\t\n")]
)
async def test_files_as_other_systems_save_them(job, encoding, end):
    lines = [row("é", prompt="a\u2028b"), row(2, "completions/"), row("c", "https://api.example/V1/Completions")]
    assert await job(end.join([*lines, ""]).encode(encoding)) == ["é", 2, "c"]
    assert read(job.out)[0]["response"]["body"] == {"prompt": "a\u2028b"}
    assert await job(lines) == []


async def test_a_bad_row_gets_its_error_and_stops_nothing(job, monkeypatch):
    monkeypatch.setattr(rows, "MAX_LINE", 200)
    bad = {
        row("a"): "line 1 has the same `custom_id`",
        row("b", "/health"): "`url` must be one of",
        row("c").replace("POST", "GET"): "`method`",
        row(None): "`custom_id` is required",
        row("d", prompt="x" * 1000): "limit of 200",
        row("e", prompt="é"): "cannot be read as text",
        "[1]": "must be a JSON object",
    }
    content = "\n".join([row("a"), *bad, row("z")]).encode("latin-1")
    assert await job(content) == ["a", "z"]
    errors = [line["error"]["message"] for line in read(job.out) if line["error"]]
    for number, (message, words) in enumerate(zip(errors, bad.values(), strict=True), 2):
        assert message.startswith(f"Line {number}: ") and words in message
    before = job.out.read_bytes()
    assert await job(content) == [] and job.out.read_bytes() == before


async def test_it_resumes_from_a_cut_at_any_byte(job):
    lines = [row("é"), "{", row("b", status=400)]
    await job(lines)
    whole = job.out.read_bytes()
    for size in {
        *range(0, len(whole), 17),
        *(at + d for at, byte in enumerate(whole) if byte in b"\n\xc3" for d in (-1, 0, 1)),
    }:
        job.out.write_bytes(whole[:size])
        await job(lines)
        assert job.out.read_bytes() == whole


async def test_mended_rows_and_a_servers_failures_run_again_but_a_changed_row_is_refused(job):
    await job([row("fine"), row("typo", status=400), row("unlucky", status=500), row("hopeless", status=400), "{"])
    lines = [row("new"), row("fine"), row("typo"), row("unlucky", status=500), row("hopeless", status=400)]
    assert await job(lines) == ["new", "typo", "unlucky"]
    assert [line["custom_id"] for line in read(job.out)] == ["fine", "hopeless", "new", "typo", "unlucky"]
    with pytest.raises(SetupError, match="line 1, answers another request than line 1"):
        await job([row("fine", prompt="other")])


async def test_a_stored_output_of_the_first_version_resumes(job):
    shutil.copy(FIXTURES / "replies-v1.jsonl", job.out)
    assert await job((FIXTURES / "requests.jsonl").read_bytes()) == ["third"]
    assert job.out.read_bytes().startswith((FIXTURES / "replies-v1.jsonl").read_bytes())


async def test_what_is_no_batch_is_refused_and_left_alone(job, tmp_path):
    with pytest.raises(SetupError, match="not JSON Lines"):
        await job(json.dumps([json.loads(row("a"))], indent=1).encode())
    with pytest.raises(SetupError, match="has no requests"):
        await job(b"\r\n")
    assert not job.out.exists()
    for content in (b"my notes", b'{"a": 1}', row("a").encode()):
        job.out.write_bytes(content)
        with pytest.raises(SetupError, match="not a batch's reply"):
            await job([row("a")])
        assert job.out.read_bytes() == content
    job.out.unlink()
    with open_worklist(tmp_path / "in", job.out), pytest.raises(SetupError, match="another batch"):
        await job([row("a")])


async def test_no_damage_to_either_file_gives_more_than_a_clear_error(job):
    draw, source = random.Random(0), "\n".join([row("a", prompt="é"), row(2, status=400), "{"]).encode()
    await job(source)
    files, finished = [source, job.out.read_bytes()], 0
    for _ in range(150):
        damaged = [bytearray(file) for file in files]
        at = draw.randrange(len(victim := draw.choice(damaged)))
        victim[at : at + draw.choice([0, 1, 9])] = draw.choice([b"", b"\xff", b"\0", b"\n", b'"', b"[" * 999, b"1e999"])
        job.out.write_bytes(damaged[1])
        try:
            await job(bytes(damaged[0]), lambda each: echo(each._replace(body=b"{}")))
            finished += 1
        except SetupError as error:
            assert "line" in error.message or "cannot read" in error.message or "JSON Lines" in error.message
    assert finished > 50


async def test_memory_does_not_grow_with_the_file(tmp_path):
    peaks = []
    for count in (100, 100, 2000):
        (tmp_path / "in").write_text("\n".join(row(number, prompt="x" * 500) for number in range(count)))
        tracemalloc.start()
        with open_worklist(tmp_path / "in", tmp_path / f"out-{len(peaks)}") as worklist:
            await run_job(worklist, echo, 4)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 100_000


async def test_a_busy_server_is_waited_for_and_one_that_cannot_be_used_stops_the_job(job, monkeypatch):
    troubles = [Overloaded("full"), Unavailable("restarting")]

    async def complete(call):
        if troubles:
            raise troubles.pop()
        return {}

    with serving([Endpoint("POST", "/v1/completions", complete, summary="")], api_key="k") as site:
        async with over_http(f"127.0.0.1:{site.port}", "k") as sender:
            await job([row("a")], sender)
            monkeypatch.setattr(senders, "PATIENCE_SECONDS", 0.05)
            troubles += [Unavailable("down")] * 9
            with pytest.raises(Unavailable, match="status 503"):
                await job([row("b")], sender)
        for port, kind in ((site.port, Unauthorized), (free_port(), Unavailable)):
            with pytest.raises(kind):
                async with over_http(f"127.0.0.1:{port}", "wrong") as sender:
                    await job([row("b")], sender)
    assert [(line["custom_id"], line["error"]) for line in read(job.out)] == [("a", None)]
