"""The API's flags, on a real server."""

import openai
import pytest

from tests.support.models import tiny_llama
from tests.support.openai_server import client_of
from tests.support.servers import running


def test_key_cors_defaults_and_the_queues_bound():
    flags = ["--api-key", "k", "--cors-origin", "*", "--sampling-defaults", '{"max_tokens": 3}']
    queue = ["--max-running", 1, "--max-waiting", 1]
    with running("serve", tiny_llama(), *flags, *queue) as server, client_of(server, "k") as client:
        hello = {"model": "", "messages": [{"role": "user", "content": "Hello"}], "extra_body": {"ignore_eos": True}}
        assert server.call("/v1/models")[0] == server.call("/tokenize", {"prompt": "a"})[0] == 401
        raw = client.chat.completions.with_raw_response.create(**hello, extra_headers={"origin": "https://a.example"})
        assert (raw.headers["access-control-allow-origin"], raw.parse().usage.completion_tokens) == ("*", 3)

        with client.chat.completions.create(**hello, n=128, max_tokens=4000, stream=True):
            with pytest.raises(openai.RateLimitError) as caught:
                client.chat.completions.create(**hello, stream=True)
            assert caught.value.response.headers["retry-after"] == "1"
        server.wait_until(lambda: not server.metric("baton_requests_running") + server.metric("baton_requests_waiting"))
        assert client.chat.completions.create(**hello).choices[0].finish_reason == "length"
