"""The HTTP layer under every route, over real sockets."""

import asyncio
import contextlib
import gzip
import http.client
import json
import logging
import random
import re
import threading
import warnings
from collections import defaultdict

import msgspec
import pytest

from baton.api.body import convert, parse_json
from baton.api.endpoint import Endpoint
from baton.api.responses import Stream
from baton.request.errors import InvalidRequest, Overloaded
from tests.api.harness import serving
from tests.support.servers import wait_for

LIMIT = 300_000
seen = defaultdict(threading.Event)


class Note(msgspec.Struct):
    text: str
    count: int = 1


async def echo(call):
    return call.body


async def wait_forever(call):
    name = call.http.query_params["name"]
    seen[f"{name} began"].set()
    try:
        await asyncio.Event().wait()
    finally:
        seen[f"{name} ended"].set()


async def stream(call):
    async def chunks():
        match call.http.query_params["name"]:
            case "refused":
                raise InvalidRequest("not this", "name")
            case "broken":
                yield b"data: 1\n\n"
                raise RuntimeError("a secret")
            case "flood":
                try:
                    for _ in range(1024):
                        yield b"x" * 65536
                    seen["flood ran out"].set()
                finally:
                    seen["flood ended"].set()
            case "queued":
                await wait_forever(call)
            case _:
                yield b"data: 1\n\n"
                await wait_forever(call)

    return Stream(chunks())


async def busy(call):
    call.headers["x-where"] = "é\r\nset-cookie: a=b"
    raise Overloaded("full")


async def upload(call):
    return sum([len(piece) async for piece in call.pieces])


ENDPOINTS = [
    Endpoint("POST", "/v1/echo", echo, summary="Echo", body=Note, reply=Note),
    Endpoint("GET", "/wait", wait_forever, summary="Wait"),
    Endpoint("GET", "/stream", stream, summary="Stream", event=Note),
    Endpoint("GET", "/busy", busy, summary="Refuse", access="public"),
    Endpoint("POST", "/upload", upload, summary="Count", streams_body=True),
    Endpoint("POST", "/control", echo, summary="Control", access="cluster"),
]


@pytest.fixture(scope="module")
def site():
    with serving(ENDPOINTS, max_body_bytes=LIMIT) as site:
        yield site


def read_reply(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


TEXT = '{"text": "café", "count": 2}'


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (TEXT.encode(), {}),
        (TEXT.encode(), {"content_type": "application/x-www-form-urlencoded"}),
        (TEXT.encode("utf-8-sig"), {}),
        (TEXT.encode("utf-16"), {}),
        (TEXT.encode("utf-16-le"), {}),
        (TEXT.encode("cp1252"), {"content_type": "application/json; charset=windows-1252"}),
        (f"\r\n {TEXT}\r\n\r\n".encode(), {}),
        (f"'{TEXT}'".encode(), {}),
        (gzip.compress(TEXT.encode(), mtime=0), {"content_encoding": "gzip"}),
        ([TEXT[:9].encode(), TEXT[9:].encode()], {}),
        (b'{"text": "caf\\u00e9", "count": 2.0, "unknown": {"a": []}}', {}),
        (b'{"text": "caf\\u00e9", "count": "2"}', {}),
    ],
)
def test_bodies_as_shells_and_editors_write_them(site, body, headers):
    assert site.send("POST", "/v1/echo", body, **headers).json == {"text": "café", "count": 2}


def test_raw_line_breaks_half_emoji_and_null(site):
    reply = site.send("POST", "/v1/echo", b'{"text": "a\n\tb \\ud83d \\ud83d\\ude42", "count": null}')
    assert reply.json == {"text": "a\n\tb \ufffd 🙂", "count": 1}


@pytest.mark.parametrize(
    ("body", "words", "param"),
    [
        (b"", "empty", None),
        (b'{"text": "a",}', ": column 14", None),
        (b'{"text": "a",\n}', "line 2 column 1", None),
        (b'```json\n{"text": "a"}\n```', "near '```json", None),
        (b"{text: a}", "shell", None),
        (b"[]", "must be a JSON object", None),
        (b'{"text": "a", "count": NaN}', "NaN", None),
        (b'{"text": "a", "other": 1e999}', "1e999", None),
        (b'{"text": "a", "count": ' + b"9" * 5000 + b"}", "JSON", None),
        (TEXT.encode("cp1252"), "UTF-8", None),
        (b"{}", "`text` is required", "text"),
        (b'{"text": "a", "count": 1.5}', "expected `int`", "count"),
        (b'{"text": "a", "other": ' + b"[" * 64 + b"]" * 64 + b"}", "64 levels", None),
        (b"[" * 200_000, "64 levels", None),
        (b"\xef\xbb\xbf" + b"[" * 200_000, "64 levels", None),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_a_bad_body_is_a_400_that_names_the_cause(site, body, words, param):
    reply = site.send("POST", "/v1/echo", body)
    assert (reply.status, reply.error["type"], reply.error["param"]) == (400, "invalid_request_error", param)
    assert words in reply.error["message"]


def test_small_values_are_limited_by_their_count_outside_strings():
    def status(other, encoding="utf-8"):
        reply = site.send("POST", "/v1/echo", f'{{"text": "a", "count": "2", "other": {other}}}'.encode(encoding))
        return (
            reply.json["count"] if reply.status == 200 else (reply.status, re.search(r"\d+", reply.error["message"])[0])
        )

    with serving(ENDPOINTS) as site:
        assert status(json.dumps([0] * 1_999_000)) == status(json.dumps([""] * 399_000)) == 2
        assert status(json.dumps(["\\", '[{"",,,,,\\"' * 410_000])) == 2
        assert status(json.dumps([0.5] * 50_000)) == status(json.dumps([0.5] * 50_000), "utf-16") == 2
        assert status(json.dumps([0.5] * 50_001)) == status(json.dumps([1e300] * 50_001), "utf-16") == (413, "50000")
        assert status(json.dumps([0.5] * 500_000)) == (413, "50000")
        assert status(f'0.5, "logit_bias": {json.dumps(dict.fromkeys(range(60_000), -0.5))}') == 2
        assert status(json.dumps([0] * 2_000_001)) == (413, "2000000")
        assert status(json.dumps(dict.fromkeys(range(400_001), 0))) == (413, "400000")
        assert status(json.dumps(["\\", *[[]] * 400_001]), "utf-16") == (413, "400000")


def test_any_damage_to_a_body_gives_json_or_a_clear_error():
    rng, sound = random.Random(0), rb'{"text": "a\\\"\ud83d\ude42", "count": 2e0, "other": [1.5, {"b": null}]}'
    pieces = [
        b"\\",
        b'"',
        b"\\ud83d",
        b"\\udc00",
        b"\xff",
        b"\0",
        b"[",
        b"}",
        b"9" * 500,
        b"e999",
        b"\n",
        b"\xed\xa0\x80",
    ]
    for _ in range(5000):
        raw = bytearray(sound)
        for _ in range(rng.randrange(1, 4)):
            place = rng.randrange(len(raw))
            raw[place : place + rng.randrange(3)] = rng.choice(pieces)
        charset = rng.choice(["", "utf-7", "latin-1", "unicode_escape", "punycode", "hex", "\0", "utf-16"])
        with contextlib.suppress(InvalidRequest), warnings.catch_warnings(action="ignore"):
            value = parse_json(bytes(raw), f"application/json; charset={charset}" if charset else "", bounded=True)
            msgspec.json.encode(value)  # so it has no half of an emoji
            convert(value, Note, strings=rng.choice([0, 10**6]))


def test_nesting_counts_levels_not_brackets(site):
    body = b'{"text": "%b", "other": %b}' % (b"[" * 500, b"[" * 63 + b"]" * 63)
    assert site.send("POST", "/v1/echo", body).status == 200


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (b" " * (20 * LIMIT), {"connection": "close"}),
        ([b" " * LIMIT] * 20, {}),
        (gzip.compress(b" " * (20 * LIMIT), mtime=0), {"content_encoding": "gzip"}),
    ],
    ids=["declared", "chunked", "compressed"],
)
def test_a_client_that_sends_too_much_gets_to_read_why(site, body, headers):
    reply = site.send("POST", "/v1/echo", body, **headers)
    assert reply.status == 413 and str(LIMIT) in reply.error["message"]


def test_a_declared_size_is_refused_before_the_body_comes(site):
    with site.connect(b"POST /v1/echo HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n") as connection:
        assert read_reply(connection)[0] == 413


def test_an_upload_has_no_limit(site):
    assert site.send("POST", "/upload", b"x" * (3 * LIMIT)).json == 3 * LIMIT


def test_an_offer_of_http2_keeps_its_body(site):
    head = (
        b"POST /v1/echo HTTP/1.1\r\nConnection: Upgrade, HTTP2-Settings\r\nContent-Length: 12\r\nUpgrade: h2c\r\n\r\n"
    )
    with site.connect(b"") as connection:
        for _ in range(2):
            connection.sendall(head + b'{"text":"a"}')
            assert read_reply(connection) == (200, b'{"text":"a","count":1}')


def test_routes_are_found_or_explained(site):
    assert site.send("POST", "//v1//echo/", TEXT.encode()).status == 200
    assert "Did you mean /v1/echo?" in site.send("POST", "/echo", {}).error["message"]
    wrong_method = site.send("GET", "/v1/echo")
    assert (wrong_method.status, wrong_method.headers["allow"]) == (405, "POST")
    assert site.send("POST", "/control", {}).status == 404  # there is no cluster key


def test_an_overload_says_when_to_retry_and_headers_stay_one_line(site):
    reply = site.send("GET", "/busy")
    assert (reply.status, reply.headers["retry-after"], reply.error["type"]) == (429, "1", "rate_limit_error")
    assert "set-cookie" not in reply.headers and reply.headers["x-where"].startswith("\\xe9\\r\\n")


def test_request_ids(site):
    assert site.send("GET", "/busy", x_request_id="job-7").headers["x-request-id"] == "job-7"
    made = {site.send("GET", "/nowhere", x_request_id="a b").headers["x-request-id"] for _ in range(2)}
    assert len(made) == 2 and all(name.startswith("req_") for name in made)


def test_a_stream_fails_with_a_status_before_its_first_byte_and_with_an_event_after(site):
    assert site.send("GET", "/stream?name=refused").status == 400
    reply = site.send("GET", "/stream?name=broken")
    first, last, _ = reply.data.split(b"\n\n")
    error = json.loads(last.removeprefix(b"data: "))["error"]
    assert (reply.status, first, error["type"]) == (200, b"data: 1", "server_error")
    assert reply.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert "secret" not in error["message"] and reply.headers["x-request-id"] in error["message"]


@pytest.mark.parametrize("target", ["/wait?name=whole", "/stream?name=queued", "/stream?name=streaming"])
def test_work_stops_when_the_client_leaves(site, target, caplog):
    caplog.set_level(logging.INFO)
    name = target.partition("=")[2]
    with site.connect(f"GET {target} HTTP/1.1\r\nX-Request-Id: {name}\r\n\r\n".encode()):
        assert seen[f"{name} began"].wait(60)
    assert seen[f"{name} ended"].wait(60)
    assert "status=499" in wait_for(lambda: next((line for line in caplog.messages if f"id={name}" in line), None))


def test_a_client_that_stalls_is_dropped():
    with serving(ENDPOINTS, stall_timeout=0.1) as site:
        with site.connect(b"GET /stream?name=flood HTTP/1.1\r\n\r\n"):
            assert seen["flood ended"].wait(60) and not seen["flood ran out"].is_set()
        with site.connect(b"POST /v1/echo HTTP/1.1\r\nContent-Length: 9\r\n\r\n{") as connection:
            assert read_reply(connection)[0] == 408
        with site.connect(b"POST /v1/echo HTTP/1.1\r\nContent-Le") as connection:
            assert connection.recv(1) == b""


def test_headers_are_bounded(site):
    with site.connect(b"GET /busy HTTP/1.1\r\nCookie: ".ljust(65537, b"a")) as connection:
        status, text = read_reply(connection)
    assert status == 400 and b"65536" in text


def test_a_drain_that_runs_out_tells_its_clients():
    with (
        serving(ENDPOINTS, drain_timeout=0.05) as site,
        site.connect(b"GET /wait?name=late HTTP/1.1\r\n\r\n") as whole,
        site.connect(b"GET /stream?name=later HTTP/1.1\r\n\r\n") as streamed,
    ):
        assert seen["late began"].wait(60) and seen["later began"].wait(60)
        site.stop()
        assert read_reply(whole)[0] == 503
        assert b'"code":"unavailable"' in read_reply(streamed)[1]


def test_keys_and_cors():
    with serving(ENDPOINTS, api_key="clé", cluster_key="inner", cors_origins=("https://a.example",)) as site:

        def status(path, authorization):
            return site.send("POST", path, {"text": ""}, authorization=authorization.encode()).status

        tries = ["Bearer clé", "bearer  clé", "Bearer inner", "Bearer cl", "Bearer clé2", "Basic clé", "Bearer", ""]
        assert [status("/v1/echo", each) for each in tries] == [200, 200, 200, 401, 401, 401, 401, 401]
        assert [status("/control", each) for each in ("Bearer inner", "Bearer clé")] == [200, 401]
        assert status("//v1/echo/", "") == 401
        assert site.send("GET", "/busy").status == 429

        refused = site.send("POST", "/v1/echo", {}, origin="https://a.example")
        assert refused.error["code"] == "invalid_api_key"
        assert refused.headers["access-control-allow-origin"] == "https://a.example"
        ask = {"access_control_request_method": "POST", "access_control_request_headers": "authorization"}
        assert site.send("OPTIONS", "/v1/echo", origin="https://a.example", **ask).status == 200
        assert site.send("OPTIONS", "/v1/echo", origin="https://b.example", **ask).status == 400

        paths = site.send("GET", "/openapi.json").json["paths"]
        assert (
            paths["/control"]["post"]["security"] == [{"cluster_key": []}] and "security" not in paths["/busy"]["get"]
        )


def test_cors_is_off_by_default(site):
    assert "access-control-allow-origin" not in site.send("GET", "/busy", origin="https://a.example").headers


def test_a_path_cannot_forge_a_log_line(site, caplog):
    caplog.set_level(logging.INFO)
    site.send("GET", "/a%0Astatus=200%1B[2J")
    line = wait_for(lambda: next((line for line in caplog.messages if "status=404" in line), None))
    assert line.isprintable() and r'path="/a\nstatus=200\u001b[2J"' in line
