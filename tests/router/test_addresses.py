"""URLs as people write them, and DNS names whose addresses change."""

import socket

import pytest

from baton.request.errors import SetupError
from baton.router import Router, RouterSettings
from baton.router.addresses import normalize_url
from tests.router.stand_ins import StandInLink, StandInUpstream, router_over, until


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ("host:8000", "http://host:8000"),
        (" HTTP://Host:8000/v1/\r\n", "http://host:8000"),
        ("https://host/openai/v1", "https://host:443/openai"),
        ("http://[::1]:1/", "http://[::1]:1"),
    ],
)
def test_a_url_has_one_form(given, url):
    assert normalize_url(given) == url


@pytest.mark.parametrize(
    "given", ["", "tcp://host:1", "host:port", "host:99999", "http://u:p@host", "a b", "h/?q", "a..b"]
)
def test_a_bad_url_is_refused(given):
    with pytest.raises(SetupError):
        normalize_url(given)


async def test_a_name_is_followed_as_its_addresses_change(monkeypatch):
    answer, real = ["127.0.0.1", "::1"], socket.getaddrinfo

    def getaddrinfo(host, port, *args, **kwargs):
        if host == "pods.test" and not answer:
            raise socket.gaierror("no answer")
        return [e for ip in (answer if host == "pods.test" else [host]) for e in real(ip, port, *args, **kwargs)]

    def in_service():
        return {name.partition(":")[0] for name, member in router.fleet.members.items() if member.state == "up"}

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    async with (
        StandInUpstream().listening() as first,
        StandInUpstream().listening("127.0.0.2", first.port),
        Router(RouterSettings(dns_interval=0.01)) as router,
    ):
        router.add_engine(f"pods.test:{first.port}", "upstream")
        await until(lambda: in_service() == {"127.0.0.1"})
        (old,) = router.fleet.members.values()  # its IPv6 address is the same server
        answer.append("127.0.0.2")
        await until(lambda: in_service() == {"127.0.0.1", "127.0.0.2"})

        old.active = 1
        answer.remove("127.0.0.1")
        await until(lambda: old.state == "draining")
        await router.settle()
        assert old.name in router.fleet.members
        old.active = 0
        await until(lambda: old.name not in router.fleet.members)

        answer.clear()
        await router.settle()
        assert in_service() == {"127.0.0.2"}


async def test_a_key_may_end_with_a_line_break():
    async with StandInUpstream().listening() as upstream, Router(RouterSettings(upstream_key="key\r\n")) as router:
        router.add_engine(upstream.url, "upstream")
        await until(lambda: router.healthy)


async def test_health_checks_outlive_an_unforeseen_error():
    async def broken():
        raise ValueError("unforeseen")

    async with router_over(link := StandInLink()) as router:
        link.status = broken
        await until(lambda: "ValueError: unforeseen" in router.fleet.engines[0].trouble)
        assert not router.healthy
        del link.status
        await until(lambda: router.healthy)
