"""OpenAI's Responses API."""

from functools import partial
from typing import Any

from starlette.responses import Response

from baton.api.dialect import frontend_for
from baton.api.endpoint import Call, Endpoint
from baton.api.openai.responses.conversation import Item, ResponsesBody, read_conversation
from baton.api.openai.responses.store import ResponseStore, response_of_item
from baton.api.openai.responses.writer import ResponseWriter
from baton.api.openai.unsupported import refuse_unsupported, unsupported
from baton.frontend import Frontends
from baton.frontend.frontend import in_thread_if_long
from baton.frontend.options import MAX_TOKENS, MAX_TOP_LOGPROBS, check_range
from baton.request.errors import InvalidRequest, NotFound

_ADVICE = {
    "background": "Use `stream`, or `baton batch`.",
    "conversation": "Use `previous_response_id`.",
    "prompt": "Send the text in `instructions` and `input`.",
}
_GONE = "It may have been made with `store` false or another key, deleted, or dropped for newer ones."


class PreviousResponseNotFound(InvalidRequest):
    """Clients know this code as the cue to send the whole history."""

    code = "previous_response_not_found"


def responses_endpoints(frontends: Frontends) -> list[Endpoint]:
    routes, route = _ResponseRoutes(frontends), partial(Endpoint, reply=dict[str, Any])
    return [
        route(
            "POST",
            "/v1/responses",
            routes.create,
            summary="Answer a conversation, in the shapes of OpenAI's Responses",
            body=ResponsesBody,
            event=dict[str, Any],
        ),
        route("GET", "/v1/responses/{response_id}", routes.retrieve, summary="Read a stored response"),
        route("DELETE", "/v1/responses/{response_id}", routes.delete, summary="Forget a stored response"),
    ]


class _ResponseRoutes:
    def __init__(self, frontends: Frontends) -> None:
        self._frontends = frontends
        self._store = ResponseStore(frontends.router.settings.shared_folder)

    async def create(self, call: Call) -> Any:
        body: ResponsesBody = call.body
        refuse_unsupported(call.json)
        for field, advice in _ADVICE.items():
            if call.json.get(field):
                raise unsupported(field, advice)
        check_range("top_logprobs", body.top_logprobs, 0, MAX_TOP_LOGPROBS)
        check_range("max_output_tokens", body.max_output_tokens, -1, MAX_TOKENS)
        options = body.options(n=1, logprobs=body.top_logprobs if body.wants_logprobs else None)
        if body.max_output_tokens is not None:
            options.max_tokens = body.max_output_tokens
        frontend = await frontend_for(self._frontends, call, body.model)
        earlier, items = await self._earlier(call, body), await self._resolved(call, body.items)
        size = len(call.raw) + 100 * len(earlier)
        conversation, tools = await in_thread_if_long(size, lambda: read_conversation(body, earlier, items))
        run = frontend.generate([await frontend.chat_prompt(conversation)], options, ceiling=True)
        keep = partial(self._store.put, call.client, [*earlier, *items])
        return await ResponseWriter(call, frontend, run, tools, keep).respond(body.stream)

    async def retrieve(self, call: Call) -> Response:
        if call.http.query_params.get("stream") == "true":
            raise unsupported("stream", "A stored response is read whole.")
        name = call.http.path_params["response_id"]
        if (response := await self._store.response(call.client, name)) is None:
            raise NotFound(f"There is no response `{name[:100]}`. {_GONE}", "response_id")
        return Response(response, media_type="application/json")

    async def delete(self, call: Call) -> dict[str, Any]:
        name = call.http.path_params["response_id"]
        if not await self._store.delete(call.client, name):
            raise NotFound(f"There is no response `{name[:100]}`. {_GONE}", "response_id")
        return {"id": name, "object": "response", "deleted": True}

    async def _earlier(self, call: Call, body: ResponsesBody) -> list[Item]:
        if not (name := body.previous_response_id):
            return []
        if (items := await self._store.history(call.client, name)) is None:
            raise PreviousResponseNotFound(f"There is no response `{name[:100]}`. {_GONE}", "previous_response_id")
        return items

    async def _resolved(self, call: Call, items: list[Item]) -> list[Item]:
        """With each `item_reference` replaced by the output item that it names. Each response is read once."""
        resolved, outputs, named = list(items), dict[str, dict[str, Item]](), set[str]()
        for index, item in enumerate(items):
            if item.get("type") == "item_reference" or item.keys() == {"id"}:
                name, where = str(item.get("id")), f"input[{index}].id"
                if name in named:  # or a small body could stand for a huge one
                    raise InvalidRequest(f"`{where}` names the item `{name}` a second time.", where)
                named.add(name)
                if (response := response_of_item(name)) not in outputs:
                    outputs[response] = {each["id"]: each for each in await self._store.output(call.client, response)}
                if name not in outputs[response]:
                    raise NotFound(f"`{where}`: no stored response has the item `{name[:100]}`. {_GONE}", where)
                resolved[index] = outputs[response][name]
        return resolved
