import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from baton.request.errors import SetupError
from baton.service import worker
from baton.service.config import WorkerConfig
from baton.workers import Context
from tests.support.servers import run_baton, running, wait_for

SERVICES = Path(__file__).with_name("services.py")
EXAMPLES = Path(__file__).parents[2] / "examples"


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def together(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: server.call("/predict", body), bodies))


@pytest.fixture(scope="module", params=["zmq", "queue"])
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def single(transport):
    with running("run", f"{SERVICES}:Single", "--transport", transport, "--device", "cpu") as server:
        yield server


def test_the_flag_selects_the_transport(single, transport):
    single.wait_until(lambda: {"zmq": "over ZmqTransport", "queue": "over QueueTransport"}[transport] in single.log)
    for child in single.workers().values():
        has_zmq = any("libzmq" in region.path for region in child.memory_maps())
        assert has_zmq == (transport == "zmq")


def test_plain_replies(single):
    for value in (None, 0, "é\n", [1, {"a": 2**70}]):
        assert single.call("/predict", {"do": "echo", "value": value}) == (200, value)
    reply = single.call("/predict", {"do": "describe"})[1]
    assert reply == {"device": "cpu", "pid": single.workers()["worker-0"].pid, "array": [[1, 0], [0, 1]], "scalar": 0.5}
    assert single.call("/predict", b"\xff\0", {"content-type": "image/png"}) == (200, {"bytes": [255, 0]})


def test_concurrent_streams_are_whole_and_in_order(single):
    lengths = [0, 1, 2, 30_000, 500, 3]
    replies = together(single, [{"do": "count", "n": n} for n in lengths])
    assert [(status, lines(text)) for status, text in replies] == [(200, list(range(n))) for n in lengths]


def test_no_item_waits_for_the_next(single, tmp_path):
    with single.open("/predict", {"do": "burst_then_wait", "folder": str(tmp_path)}) as response:
        assert response.getheader("content-type") == "application/x-ndjson"
        assert [json.loads(response.readline()) for _ in range(100)] == list(range(100))
        (tmp_path / "open").touch()
        assert lines(response.read()) == ["through"]


def test_an_exception_fails_only_its_request(single):
    pid = single.workers()["worker-0"].pid
    bodies = [{"do": do} for do in ("fail", "exit", "unsendable", "refuse", "fail_midway", "describe")]
    failed, exited, unsendable, refused, midway, fine, malformed = together(single, [*bodies, b"{"])
    assert [reply[0] for reply in (failed, exited, unsendable, refused, malformed)] == [500, 500, 500, 400, 400]
    assert "ValueError" in failed[1]["error"]["message"] and "secret" not in failed[1]["error"]["message"]
    assert (refused[1]["error"]["message"], refused[1]["error"]["param"]) == ("`x` is wrong.", "x")
    first, last = lines(midway[1])
    assert (first, last["error"]["type"]) == (1, "server_error")
    assert fine[1]["pid"] == pid
    assert 'in fail\n    raise ValueError("a secret")' in single.log


def test_a_disconnect_closes_a_stream(single, tmp_path):
    with single.open("/predict", {"do": "endless", "pause": 0.01, "folder": str(tmp_path)}) as response:
        response.readline()
    wait_for((tmp_path / "closed").exists)
    assert single.call("/predict", {"do": "echo", "value": 1}) == (200, 1)


def test_a_queued_request_whose_client_left_never_runs(single, tmp_path):
    left = single.log.count("status=499")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(single.call, "/predict", {"do": "wait", "folder": str(tmp_path)})
        wait_for(lambda: any(tmp_path.glob("pid-*")))
        with single.post_without_reading("/predict", {"do": "mark", "folder": str(tmp_path)}):
            single.call("/health")
        wait_for(lambda: single.log.count("status=499") > left)
        # Refused by the worker, which shows that it has also read the cancel that went before.
        assert single.call("/predict", b"{")[0] == 400
        (tmp_path / "open").touch()
        assert first.result() == (200, "through")
    assert single.call("/predict", {"do": "echo", "value": 1}) == (200, 1)
    assert not (tmp_path / "ran").exists()


def test_a_long_stream_waits_for_a_slower_reader(single, tmp_path):
    """Ten times the window, so the reader's progress must get back to the worker."""
    with single.open("/predict", {"do": "endless", "size": 100_000, "folder": str(tmp_path)}) as response:
        assert [json.loads(response.readline())[0] for _ in range(400)] == list(range(400))
    wait_for((tmp_path / "closed").exists)
    assert int((tmp_path / "closed").read_text()) < 400 + 500  # the window and the kernel's buffers


def test_a_stalled_reader_is_cancelled_in_bounded_memory(tmp_path):
    with running("run", f"{SERVICES}:Single", "--stall-timeout", 0.3) as server:
        with server.post_without_reading("/predict", {"do": "endless", "size": 100_000, "folder": str(tmp_path)}):
            wait_for((tmp_path / "closed").exists)
        assert int((tmp_path / "closed").read_text()) < 200
        assert max(child.memory_info().rss for child in server.workers().values()) < 150e6


def test_a_stalled_reader_gives_way_to_a_waiting_request(tmp_path):
    with (
        running("run", f"{SERVICES}:Single", "--stall-timeout", 600) as server,
        server.open("/predict", {"do": "endless", "size": 100_000, "folder": str(tmp_path)}) as stalled,
    ):
        assert server.call("/predict", {"do": "echo", "value": 1}) == (200, 1)
        *items, last = lines(stalled.read())
    assert [item[0] for item in items] == list(range(len(items)))
    assert "was not being read" in last["error"]["message"]


@pytest.fixture(scope="module")
def batched():
    with running("run", f"{SERVICES}:Batched") as server:
        yield server


def test_a_batch_goes_back_to_its_own_clients(batched):
    assert together(batched, [{"n": n} for n in range(8)]) == [(200, {"out": [n, 4]}) for n in range(8)]


def test_a_bad_request_does_not_sink_its_batch(batched):
    undecodable, refused, *rest = together(batched, [{"n": "x"}, {"n": -1}, {"n": 1}, {"n": 2}])
    assert (undecodable[0], refused[0], rest) == (400, 500, [(200, {"out": [1, 3]}), (200, {"out": [2, 3]})])
    raised, *rest = together(batched, [{"n": n} for n in (13, 1, 2, 3)])
    assert (raised[0], rest) == (500, [(200, {"out": [n, 1]}) for n in (1, 2, 3)])


def test_batched_streams_end_one_by_one(batched):
    replies = together(batched, [{"n": n, "stream": True} for n in (0, 1, 5, 3)])
    assert [lines(text) for _, text in replies] == [[{"out": step} for step in range(n)] for n in (0, 1, 5, 3)]


def test_streams_that_run_again_alone_can_still_be_cancelled(batched):
    def first_line(n):
        with batched.open("/predict", {"n": n, "stream": True}) as response:
            return response.status, response.readline()

    with ThreadPoolExecutor(4) as pool:
        raised, *rest = pool.map(first_line, [13, 10**12, 10**12, 10**12])
    assert (raised[0], rest) == (500, [(200, b'{"out":0}\n')] * 3)


def test_a_batch_starts_after_its_timeout_and_must_come_back_whole():
    with running("run", f"{SERVICES}:Impatient") as server:
        assert server.call("/predict", 1) == (200, 1)
        status, reply = server.call("/predict", 2)
        assert (status, reply["error"]["message"][:25]) == (500, "predict got a batch of 1,")


def test_a_loop_sees_arrivals_cancellations_and_its_own_failure():
    with running("run", f"{SERVICES}:Ticker") as server, server.open("/predict", {}) as first:
        assert first.readline() == b"1\n"
        with server.open("/predict", {}) as second:
            assert second.readline() == b"2\n"
            wait_for(lambda: first.readline() == b"2\n")
        assert b"1\n" in iter(first.readline, b"")
        assert server.call("/predict", {"answer": [5]}) == (200, [5])
        assert server.call("/predict", {"crash": True})[0] == 500
        assert "ValueError" in lines(first.read())[-1]["error"]["message"]
        assert server.call("/predict", {"answer": 6}) == (200, 6)


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("nowhere.py:X", "nowhere.py does not exist"),
        (str(SERVICES), "is not FILE.py:CLASS"),
        (f"{SERVICES}:Absent", "does not define 'Absent'"),
        (f"{SERVICES}:Path", "is not a subclass of baton.Service or baton.Loop"),
        (f"{SERVICES}:NoPredict", "has no predict method"),
    ],
    ids=["file", "form", "name", "class", "method"],
)
def test_a_wrong_target_is_named(target, words, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SetupError, match=words):
        worker.run(WorkerConfig(target, "cpu", "zmq"), Context("worker-0", "unused"))


def test_a_loop_can_answer_from_other_threads():
    with running("run", f"{SERVICES}:Threaded") as server:
        for lengths in ([3], [0, 1, 2000, 500, 7, 2000]):
            replies = [(status, lines(text)) for status, text in together(server, lengths)]
            assert replies == [(200, list(range(n))) for n in lengths]


def test_an_unknown_log_level_is_named():
    result = run_baton("run", f"{SERVICES}:Single", env={"BATON_LOG_LEVEL": "verbose"})
    assert result.returncode == 2 and "verbose" in result.stderr and "Traceback" not in result.stderr


def test_a_failed_setup_shows_its_traceback():
    result = run_baton("run", f"{SERVICES}:BrokenSetup", "--port", 0)
    assert result.returncode == 1 and "Traceback" in result.stderr
    assert result.stderr.endswith("baton: worker-0 failed: OSError: no weights\n")


def test_the_counter_and_collatz_examples():
    with running("run", f"{EXAMPLES}/counter.py:Counter") as server:
        assert server.call("/predict", {"n": 3}) == (200, "0\n1\n2\n")
    with running("run", f"{EXAMPLES}/collatz.py:Collatz") as server:
        six, long, bad = together(server, [{"start": 6}, {"start": 27}, {"start": "x"}])
        assert (lines(six[1]), len(lines(long[1])), bad[0]) == ([6, 3, 10, 5, 16, 8, 4, 2, 1], 112, 400)


def test_the_embedding_example():
    texts = ["A cat sat on the mat.", "The kitten is resting on a rug.", "Interest rates rose again in March."]
    with running("run", f"{EXAMPLES}/embed.py:Embed") as server:
        cat, kitten, rates = (reply["embedding"] for _, reply in together(server, [{"text": text} for text in texts]))
        assert server.call("/predict", {"text": texts[0]})[1]["embedding"] == pytest.approx(cat, abs=1e-5)
        assert server.call("/predict", {"text": 1})[0] == 400
    near, far = (sum(a * b for a, b in zip(cat, other, strict=True)) for other in (kitten, rates))
    assert len(cat) == 384 and near > 0.5 and far < 0.2
