"""The queue joined to real engines: filling it, and sending weights back."""

import contextlib
import json
import re
import runpy
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from baton.request.errors import BatonError, Conflict, InvalidRequest, SetupError, Unauthorized
from baton.rollouts import Engines, connect, fill, retries
from baton.router.members.fleet import Fleet
from tests.rollouts.support import KEY, address, queue_server
from tests.support.models import tiny_llama, tiny_llama_arrays, write_tiny_llama
from tests.support.servers import BATON, run_baton, running, wait_for

PROBES = [f"probe {number}" for number in range(4)]


def sample(queue, server):
    """The versions and logprobs of requests that reach both engines."""
    queue.clear("probe")
    fill(queue, "probe", PROBES, engines=server.url, max_tokens=4, concurrency=1, ignore_eos=True)
    batch = queue.get("probe")
    return set(batch["weight_version"].tolist()), np.stack(batch["logprobs"]).tolist()


def test_each_row_is_what_its_seed_gives_over_http(queue, server, tmp_path):
    messages = [{"role": "user", "content": "héllo\u2028there"}]
    lines = [{"prompt": "one", "answer": 1}, {"messages": messages}, {"prompt": [5, 6], "level": float("nan")}, "one"]
    path = tmp_path / "prompts.jsonl"
    path.write_bytes("\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines).encode("utf-8-sig"))
    assert fill(queue, "p", path, engines=server.url, n=3, seed=7, max_tokens=5) == (4, 0, 4)
    groups = {}
    for _ in lines:
        with queue.take("p", "t", queue.get("p").fields, 3, group=3, timeout=0) as batch:
            (group,) = set(batch["group"].tolist())
            groups[group] = batch
    assert groups[0]["extra"] == [{"answer": 1}] * 3 and groups[2]["prompt_ids"][0].tolist() == [5, 6]
    assert len({seed for batch in groups.values() for seed in batch["seed"].tolist()}) == 12
    for batch in groups.values():
        body = {"prompt": batch["prompt_ids"][2].tolist(), "seed": int(batch["seed"][2]), "max_tokens": 5}
        (choice,) = server.call("/v1/completions", {**body, "logprobs": 0, "temperature": 1})[1]["choices"]
        assert (choice["text"], choice["finish_reason"]) == (batch["text"][2], batch["finish_reason"][2])
        assert np.float32(choice["logprobs"]["token_logprobs"]).tolist() == batch["logprobs"][2].tolist()
        assert len(batch["response_ids"][2]) == len(batch["logprobs"][2])


def test_a_killed_fill_goes_on_without_duplicates_even_of_cleared_rows(server, tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text("".join(f'"prompt {number % 15}"\n' for number in range(20)))
    with queue_server("--capacity", 10_000) as small, connect(address(small)) as queue:
        arguments = ["rollouts", "fill", path, "--partition", "p", "--to", queue.address, "--engine", server.url]
        arguments += ["-n", 2, "--max-tokens", 4]
        groups = []

        def consume(count):
            for _ in range(count):
                with queue.take("p", "t", ["group"], 2, group=2, timeout=120) as batch:
                    groups.append(int(batch["group"][0]))
                    queue.clear("p", batch.rows)

        with subprocess.Popen([*BATON, *map(str, arguments)]) as first:
            try:
                consume(3)  # the capacity holds the rest back
            finally:
                first.send_signal(signal.SIGKILL)
        wait_for(lambda: len(queue.tokens("p")) == 3 + queue.status()["partitions"]["p"]["rows"] // 2 < 20)
        with ThreadPoolExecutor() as pool:
            second = pool.submit(run_baton, *arguments)
            consume(17)
            result = second.result()
        assert sorted(groups) == list(range(20)) and queue.status()["partitions"]["p"]["rows"] == 0
        assert result.returncode == 0 and "of 20 prompts" in result.stderr and "; 0 were there" not in result.stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "unfinished', "Unterminated string"),
        (b'"half \\ud800"', "surrogates"),
        (b'{"question": "x"}', r"the keys \['question'\]"),
        (b'{"prompt": 3}', "but found 3"),
        (b'{"prompt": ""}', "empty"),
        (b'{"messages": "hi"}', "with a role in each"),
        (b'"caf\xe9"', "save the file as UTF-8"),
        (b'{"prompt": [99999]}', "unknown token id"),
        (b'{"messages": [{"role": "robot", "content": "x"}]}', "role"),
    ],
)
def test_a_bad_line_is_named(queue, server, tmp_path, line, message):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(b'\xef\xbb\xbf"fine"\r\n\r\n' + line)
    with pytest.raises(InvalidRequest, match=f"prompts.jsonl, line 3: .*{message}"):
        fill(queue, "p", path, engines=server.url, max_tokens=1)


def test_weights_from_a_folder_or_tensors_survive_failed_updates_and_restarts(queue, server, tmp_path):
    Engines(server.url, KEY).update_weights(tiny_llama(0), version=0)
    engines, (_, original) = Engines(server.url, KEY), sample(queue, server)
    assert engines.update_weights(tiny_llama(1)) == 1
    versions, from_folder = sample(queue, server)
    assert versions == {1} and all(new != old for new, old in zip(from_folder, original, strict=True))
    assert engines.update_weights(tiny_llama_arrays(0)) == 2
    assert sample(queue, server) == ({2}, original)
    assert engines.update_weights(tiny_llama_arrays(1), version=10) == 10
    assert sample(queue, server) == ({10}, from_folder)

    good, name = tiny_llama_arrays(2), "model.norm.weight"
    for bad, message in [
        ({key: value for key, value in good.items() if key != name}, name),
        (good | {name: good[name][:-1]}, name),
        (good | {name: np.full_like(good[name], np.nan)}, "NaN"),
        (good | {name: "text"}, name),
        (write_tiny_llama(tmp_path / "wider", intermediate_size=32), "another model"),
        (tmp_path / "absent", "absent"),
    ]:
        with pytest.raises(BatonError, match=message):
            engines.update_weights(bad)
    assert sample(queue, server) == ({10}, from_folder)

    for engine in ("engine-0", "engine-1"):
        server.workers()[engine].kill()
    server.wait_until(lambda: all(f"{engine} is back (" in server.log for engine in ("engine-0", "engine-1")))
    server.wait_until(lambda: all(engine["state"] == "up" for engine in server.call("/fleet")[1]["engines"]))
    assert sample(queue, server) == ({10}, from_folder)


def test_running_requests_finish_first_and_paused_ones_wait_for_new_weights(queue, server):
    engines = Engines(server.url, KEY)
    old = engines.update_weights(tiny_llama_arrays(0))
    long = {"engines": server.url, "max_tokens": 1500, "ignore_eos": True}
    with ThreadPoolExecutor() as pool:
        running_fill = pool.submit(fill, queue, "before", ["long"], **long)
        wait_for(lambda: server.metric("baton_requests_running") or running_fill.done())
        engines.pause()
        assert server.metric("baton_requests_running") == 0
        waiting_fill = pool.submit(fill, queue, "after", ["short"], engines=server.url, max_tokens=2)
        wait_for(lambda: server.metric("baton_requests_waiting"))
        new = engines.update_weights(tiny_llama_arrays(1))
        assert not waiting_fill.done()
        engines.resume()
    assert len(queue.get("before")["response_ids"][0]) == 1500
    assert [queue.get(name)["weight_version"].tolist() for name in ("before", "after")] == [[old], [new]]


def test_guides_and_a_lines_own_tools_and_settings_apply(queue, server):
    messages, parameters = (
        [{"role": "user", "content": "Hi"}],
        {"type": "object", "properties": {"ok": {"type": "boolean"}}},
    )
    tools = [
        {"type": "function", "function": {"name": "act", "parameters": parameters | {"additionalProperties": False}}}
    ]
    lines = [
        "plain",
        {"messages": messages, "response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [41]}}}},
        {"prompt": "short", "max_tokens": 1, "answer": 3},
        {
            "messages": messages,
            "tools": tools,
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "response_format": {"type": "text"},
        },
    ]
    fill(queue, "p", lines, engines=server.url, regex="[0-9]{4}", max_tokens=200, concurrency=1)
    rows = queue.get("p")
    assert re.fullmatch("[0-9]{4}", rows["text"][0]) and json.loads(rows["text"][1]) == 41
    assert len(rows["response_ids"][2]) == 1 and rows["extra"] == [{}, {}, {"answer": 3}, {}]
    assert rows["prompt_ids"][3].tolist() == server.call("/tokenize", lines[3])[1]["tokens"]
    assert [[call["name"] for call in calls] for calls in rows["tool_calls"]] == [[], [], [], ["act"]]


def test_a_run_does_not_go_on_with_other_settings_or_older_weights_unless_told_to(queue, server, tmp_path):
    engines, prompts = Engines(server.url, KEY), [f"prompt {number}" for number in range(5)]

    def run(count, **settings):
        return fill(queue, "p", prompts[:count], engines=server.url, **{"max_tokens": 2} | settings)

    def serve(seed, version):
        engines.update_weights(tiny_llama_arrays(seed), version=version)

    serve(0, 107)
    run(1)
    queue.clear("p", queue.get("p").rows)  # consumed, and the queue saved and loaded: it still knows
    queue.save(tmp_path / "snapshot"), queue.clear("p"), queue.load(tmp_path / "snapshot")
    with pytest.raises(Conflict, match=r"other settings: max_tokens was 2 and is 3, top_p was unset and is 0\.5"):
        run(2, max_tokens=3, top_p=0.5)
    assert run(2, temperature=1.0, top_k=0, stop=[]) == (2, 1, 1)  # the defaults, as the command spells them out
    serve(1, 100)
    with pytest.raises(
        Conflict, match="samples of weight version 107, and the engines now serve the older version 100"
    ):
        run(3)
    serve(1, 107)
    with pytest.raises(Conflict, match="other weights or kernels as version 107"):
        run(3)
    serve(1, 108)
    assert run(3) == (3, 2, 1)
    serve(1, 100)
    assert run(4, allow_mixed=True, max_tokens=3) == (4, 3, 1)
    assert queue.get("p")["weight_version"].tolist() == [107, 108, 100]


def test_a_sample_that_new_weights_cut_in_two_is_made_again(queue, server):
    engines, long = Engines(server.url, KEY), {"engines": server.url, "max_tokens": 3000, "ignore_eos": True}
    with ThreadPoolExecutor() as pool:
        filling = pool.submit(fill, queue, "cut", ["long"], **long)
        wait_for(lambda: server.metric("baton_requests_running") or filling.done())
        engines.pause("keep")
        cut, new = server.metric("baton_requests_running"), engines.update_weights(tiny_llama_arrays(5), mode="keep")
        engines.resume()
    if not cut:
        pytest.skip("the sample had ended before the pause")
    fill(queue, "whole", ["long"], **long)
    assert queue.get("cut")["weight_version"].tolist() == [new]
    np.testing.assert_array_equal(queue.get("cut")["logprobs"], queue.get("whole")["logprobs"])


@pytest.mark.parametrize(
    ("checked", "says"),
    [
        (False, "weight version 7, and the engines now serve the older version 0"),
        (True, "has weight version 0, and the fleet 7"),
    ],
    ids=["only samples tell of the update", "a health check does too"],
)
def test_a_run_waits_through_a_servers_restart_but_takes_no_older_weights(monkeypatch, caplog, checked, says):
    versions, plain = set(), Fleet.learn

    def learn(fleet, model, revisions):
        if checked:
            plain(fleet, model, revisions)
        versions.update(revision.version for revision in revisions.values())

    monkeypatch.setattr(Fleet, "learn", learn)
    serve, env = ("serve", tiny_llama(), "--threads", 1, "--kv-tokens", 4096), {"BATON_CLUSTER_KEY": KEY}
    with queue_server("--capacity", 1000) as small, connect(address(small)) as queue, ThreadPoolExecutor() as pool:

        def consume():
            with queue.take("p", "t", ["group", "weight_version"], 1, timeout=120) as batch:
                queue.clear("p", batch.rows)
                return int(batch["group"][0]), int(batch["weight_version"][0])

        with running(*serve, env=env) as first:  # the capacity holds the run to the pace of `consume`
            filling = pool.submit(fill, queue, "p", ["x"] * 12, engines=first.url, max_tokens=2, concurrency=1)
            seen = [consume()]
        with running(*serve, env=env, port=first.port) as second:
            seen += [consume() for _ in range(3)]
            Engines(second.url, KEY).update_weights(tiny_llama_arrays(1), version=7)
            while seen[-1][1] != 7:
                seen.append(consume())
            wait_for(lambda: 7 in versions)
        with running(*serve, port=first.port):
            while not filling.done():
                if says in caplog.text:
                    monkeypatch.setattr(retries, "RESTART_SECONDS", 0)
                with (
                    contextlib.suppress(TimeoutError),
                    queue.take("p", "t", ["weight_version"], 1, timeout=0.1) as batch,
                ):
                    assert batch["weight_version"].tolist() == [7]
                    queue.clear("p", batch.rows)
        assert [group for group, _ in seen] == list(range(len(seen)))
        assert says in str(filling.exception())


def test_the_manuals_asynchronous_trainer_is_at_most_a_step_behind(queue, server):
    page, names = (Path(__file__).parents[2] / "docs" / "training.md").read_text("utf-8"), {}
    exec(page.split("### Groups")[1].split("```python")[1].split("```")[0], names)
    engines, seen = Engines(server.url, KEY), []
    engines.update_weights(tiny_llama(0), version=0)

    def learn(rows):
        seen.append(rows["weight_version"].tolist())
        return tiny_llama_arrays(len(seen))

    names["train"](queue, engines, [["a", "b"]] * 4, learn, group=2)
    assert len(seen) == 4 and all(set(versions) <= {step - 1, step} for step, versions in enumerate(seen))


def test_control_needs_the_key(server, monkeypatch):
    monkeypatch.delenv("BATON_CLUSTER_KEY", raising=False)
    with pytest.raises(SetupError, match="BATON_CLUSTER_KEY"):
        Engines(server.url)
    with pytest.raises(Unauthorized):
        Engines(server.url, "wrong").update_weights(tiny_llama_arrays(0))


def test_the_grpo_example_agrees_with_the_engines_after_each_update(queue, server, monkeypatch, capsys):
    grpo = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "grpo.py"))["main"]
    monkeypatch.setitem(grpo.__globals__, "NUMBER", re.compile(".*e"))  # which random weights sometimes earn
    monkeypatch.setitem(grpo.__globals__, "Engines", lambda url: Engines(url, KEY))
    flags = ["--model", tiny_llama(3), "--server", server.url, "--queue", queue.address, "--steps", "2"]
    monkeypatch.setattr("sys.argv", ["grpo.py", *flags])
    grpo()
    steps = re.findall(r"reward (\S+)  logprob gap (\S+)", capsys.readouterr().out)
    assert len(steps) == 2 and all(0 < float(reward) < 1 and float(gap) < 0.05 for reward, gap in steps)
