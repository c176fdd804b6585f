"""From the URL that a user gave to the servers behind it."""

import asyncio
import ipaddress
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from baton.request.errors import SetupError


@dataclass(frozen=True)
class Address:
    """One server."""

    name: str  # host:port, and the path if there is one
    url: str  # without a final slash or /v1
    host_header: str

    def headers(self, key: str | None) -> dict[str, str]:
        """A key from a file or a Kubernetes secret often ends with a line break, which servers leave out too."""
        return {"Host": self.host_header} | ({"Authorization": f"Bearer {key.strip()}"} if key else {})


def normalize_url(text: str) -> str:
    """Accept what people paste: no scheme, a final slash, or a client's base URL that ends in /v1."""
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError as error:
        raise SetupError(f"{text!r} is not a URL: {error}", "url") from None
    if parts.username or parts.password:
        raise SetupError("a URL must not hold a user or password: give the key with its own flag", "url")
    plain = (host + parts.path).isascii() and text.isprintable() and not set(text) & set(" ,?#")
    if parts.scheme not in ("http", "https") or not host or not plain:
        raise SetupError(f"{text!r} is not a server's URL, such as http://host:8000", "url")
    port = port or (443 if parts.scheme == "https" else 80)
    return f"{parts.scheme}://{_join(host, port)}{parts.path.rstrip('/').removesuffix('/v1')}"


async def resolve(url: str) -> list[Address]:
    """One address for each server behind a normalized URL. Raises `OSError`."""
    parts = urlsplit(url)
    assert parts.hostname and parts.port
    hosts = [parts.hostname]
    # A certificate names the host, and the addresses of an https name are mostly doors to one service.
    if parts.scheme == "http" and not _is_ip(parts.hostname):
        found = await asyncio.get_running_loop().getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_STREAM)
        # A host with both kinds of address must count once, or it would get twice its permits.
        family = min(entry[0] for entry in found)
        hosts = sorted({str(entry[4][0]) for entry in found if entry[0] == family})
    names = [_join(host, parts.port) + parts.path for host in hosts]
    host_header = parts.netloc.removesuffix(":443" if parts.scheme == "https" else ":80")
    return [Address(name, f"{parts.scheme}://{name}", host_header) for name in names]


def _is_ip(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
