"""GET /v1/models and /health: what is served, and whether it is up."""

import time

from baton.api.endpoint import Call
from baton.api.openai.replies import ModelCard, ModelList
from baton.frontend import Frontends
from baton.request.commands import EngineInfo
from baton.request.errors import Unavailable

_STARTED = int(time.time())


async def list_models(frontends: Frontends, call: Call) -> ModelList:
    return ModelList([_card(info) for info in frontends.router.models.values()])


async def describe_model(frontends: Frontends, call: Call) -> ModelCard:
    return _card(frontends.info(call.http.path_params["name"]))


async def health(frontends: Frontends, call: Call) -> dict[str, str]:
    if not frontends.router.healthy:
        raise Unavailable("No engine can serve a request now.")
    return {"status": "ok"}


def _card(info: EngineInfo) -> ModelCard:
    return ModelCard(info.model, _STARTED, info.context)
