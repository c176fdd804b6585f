"""The page at `/`: the files beside this one, served as they are. They hold no secret, so they need no key."""

from importlib.resources import files

from starlette.responses import Response

from baton.api.endpoint import Call, Endpoint
from baton.request.errors import NotFound

_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "mjs": "text/javascript",
    "svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser lets the sanitizer alone turn a string into markup.
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


def page_endpoints() -> list[Endpoint]:
    responses = {
        prefix + file.name: Response(file.read_bytes(), headers=_HEADERS, media_type=media_type)
        for prefix, folder in (("", files(__name__)), ("vendor/", files(__name__) / "vendor"))
        for file in folder.iterdir()
        if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    }
    index = responses.pop("index.html")

    async def page(call: Call) -> Response:
        return index

    async def asset(call: Call) -> Response:
        if (name := call.http.path_params["name"]) not in responses:
            raise NotFound(f"The page has no file {name[:200]}.")
        return responses[name]

    return [
        Endpoint("GET", "/", page, summary="A chat, and the fleet live", media_type="text/html", access="public"),
        Endpoint(
            "GET", "/page/{name:path}", asset, summary="The page's files", media_type="*/*", access="public", quiet=True
        ),
    ]
