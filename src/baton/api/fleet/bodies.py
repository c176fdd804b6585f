"""Bodies that another router wrote. They are decoded in one pass, without the lenience that people's bodies get."""

from typing import Any

import msgspec

from baton.api.endpoint import Call
from baton.request.errors import InvalidRequest


def routers_body(call: Call, kind: Any) -> Any:
    try:
        return msgspec.json.decode(call.raw, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequest(f"The body is not what a Baton router sends: {str(error)[:300]}") from None
