"""What Baton's HTTP clients have in common."""

import os

import aiohttp

CONNECT_SECONDS = 5


def describe(error: Exception) -> str:
    """A connection's failure in a few words."""
    if isinstance(error, aiohttp.ClientSSLError):  # its errno is OpenSSL's, not the system's
        return f"TLS was not established: {error.strerror}"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    if isinstance(error, aiohttp.ClientConnectorError):
        return str(error)
    return "it timed out" if isinstance(error, TimeoutError) else "it was closed"
