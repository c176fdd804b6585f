"""Anthropic's Messages API."""

from functools import partial
from typing import Any

from baton.api.anthropic.conversation import MessagesBody
from baton.api.anthropic.writer import MessageWriter, error_shape
from baton.api.dialect import frontend_for
from baton.api.endpoint import Call, Endpoint
from baton.frontend import Frontends
from baton.frontend.frontend import in_thread_if_long


def anthropic_endpoints(frontends: Frontends) -> list[Endpoint]:
    post = partial(Endpoint, "POST", body=MessagesBody, reply=dict[str, Any], error_shape=error_shape)
    return [
        post(
            "/v1/messages",
            partial(_create, frontends),
            summary="Answer a conversation, in Anthropic's shapes",
            event=dict[str, Any],
        ),
        post("/v1/messages/count_tokens", partial(_count, frontends), summary="Count the tokens of such a prompt"),
    ]


async def _create(frontends: Frontends, call: Call) -> Any:
    body: MessagesBody = call.body
    frontend = await frontend_for(frontends, call, body.model)
    prompt = await frontend.chat_prompt(await in_thread_if_long(len(call.raw), body.conversation))
    options = body.options(n=1, stop=body.stop_sequences, user=body.metadata.user_id or body.user)
    return await MessageWriter(call, frontend.generate([prompt], options, ceiling=True)).respond(body.stream)


async def _count(frontends: Frontends, call: Call) -> dict[str, int]:
    body: MessagesBody = call.body
    frontend = await frontend_for(frontends, call, body.model)
    token_ids = await in_thread_if_long(len(call.raw), lambda: frontend.tokenize(body.conversation(), False))
    return {"input_tokens": len(token_ids)}
