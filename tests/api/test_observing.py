"""What an operator sees: metrics, the log and OpenAPI."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import psutil
import pytest

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "ignore_eos": True}


def log_entries(server, request_id):
    def found():
        return [json.loads(line) for line in server.log.splitlines() if f'"{request_id}"' in line]

    return server.wait_until(found)


def test_histograms_add_up_over_api_workers(tiny):
    names = [f"baton_{name}_seconds_count" for name in ("first_token", "queue_wait", "token_gap")]
    before = [tiny.metric(name) for name in names]
    for frozen in ("api-0", "api-1"):  # so that the other one answers
        (worker := tiny.workers()[frozen]).suspend()
        try:
            tiny.wait_until(lambda worker=worker: worker.status() == psutil.STATUS_STOPPED)
            with ThreadPoolExecutor(3) as pool:
                assert {status for status, _ in pool.map(lambda _: tiny.call(CHAT, HELLO), range(3))} == {200}
        finally:
            worker.resume()
    assert [tiny.metric(name) - count for name, count in zip(names, before, strict=True)] == [6, 6, 6 * 4]


def test_a_request_is_one_line_without_its_text(tiny):
    body = HELLO | {"messages": [{"role": "user", "content": "my secret"}], "stream": True}
    tiny.call(CHAT, body, {"x-request-id": "logged"})
    tiny.call(CHAT, body | {"messages": [{"role": "my secret"}]}, {"x-request-id": "refused"})
    (entry,), (refusal,) = log_entries(tiny, "logged"), log_entries(tiny, "refused")
    assert entry.items() >= {"path": CHAT, "status": 200, "model": "tiny", "tokens": 5, "finish": "length"}.items()
    assert (refusal["status"], refusal["error"]) == (400, "invalid_request") and "my secret" not in tiny.log


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_the_engine(tiny, stream):
    body = json.dumps(HELLO | {"max_tokens": 2000, "n": 128, "stream": stream})
    head = f"POST {CHAT} HTTP/1.1\r\nX-Request-Id: left-{stream}\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", tiny.port)) as connection:
        connection.sendall((head + body).encode())
        tiny.wait_until(lambda: tiny.metric("baton_requests_running"))
    (entry,) = log_entries(tiny, f"left-{stream}")
    assert entry["status"] == 499 and "finish" not in entry
    gauges = ("baton_requests_running", "baton_requests_waiting", "baton_kv_pages_in_use")
    tiny.wait_until(lambda: not any(map(tiny.metric, gauges)))


def test_openapi_describes_what_is_really_taken_and_sent(tiny):
    _, spec = tiny.call("/openapi.json")
    assert spec["paths"].keys() >= {"/health", "/metrics", "/engine/generate", "/v1/engines/{name}/completions"}

    def check(value, described):
        jsonschema.validate(value, {**described["schema"], "components": spec["components"]})

    scored = {"logprobs": 1, "return_token_ids": True, "stream_options": {"include_usage": True}}
    for path, body in ((CHAT, HELLO | scored | {"logprobs": True}), (TEXT, {"prompt": [5, 6], "echo": True} | scored)):
        operation = spec["paths"][path]["post"]
        replies = operation["responses"]["200"]["content"]
        check(body, operation["requestBody"]["content"]["application/json"])
        check(tiny.call(path, body)[1], replies["application/json"])
        check(tiny.call(path, {})[1], operation["responses"]["default"]["content"]["application/json"])
        *events, _, _ = tiny.call(path, body | {"stream": True})[1].split("\n\n")
        for event in events:
            check(json.loads(event[6:]), replies["text/event-stream"])
        with pytest.raises(jsonschema.ValidationError):
            check({}, replies["application/json"])
