"""What can go wrong between two processes."""

from baton.request.errors import BatonError, Unavailable


class WireError(BatonError, ValueError):
    """A value cannot be encoded, or a message is truncated, oversized or of the wrong type."""

    code, status = "bad_message", 400


class PeerLost(Unavailable, ConnectionError):
    """The connection is over. Open another to go on."""

    code = "peer_lost"
