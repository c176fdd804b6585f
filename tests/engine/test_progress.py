"""A step that outlasts the health time-out does not get its engine ejected."""

from tests.support.models import SMOLLM
from tests.support.servers import running


def test_a_busy_engine_answers_health_checks_within_a_step():
    flags = "--threads", 1, "--step-tokens", 4096, "--health-timeout", 1, "--kv-tokens", 2048
    with running("serve", SMOLLM, "--quantize", "int8", *flags) as server:
        status, reply = server.call("/v1/completions", {"prompt": list(range(1200)), "max_tokens": 1})
        (engine,) = server.call("/fleet")[1]["engines"]
        assert (status, engine["status"]["steps"]) == (200, 1), reply
        assert "out of service" not in server.log
