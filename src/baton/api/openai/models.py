"""GET /v1/models and /health: what is served, and whether it is up."""

import time

from baton.api.endpoint import Call
from baton.api.model_names import ModelName, find_model, model_names
from baton.api.openai.replies import ModelCard, ModelList
from baton.frontend import Frontends
from baton.request.errors import Unavailable

_STARTED = int(time.time())


async def list_models(frontends: Frontends, call: Call) -> ModelList:
    return ModelList(list(map(_card, model_names(frontends.router, call))))


async def describe_model(frontends: Frontends, call: Call) -> ModelCard:
    return _card(find_model(frontends.router, call, call.http.path_params["name"]))


async def health(frontends: Frontends, call: Call) -> dict[str, str]:
    if not frontends.router.healthy:
        raise Unavailable("No engine can serve a request now.")
    return {"status": "ok"}


def _card(model: ModelName) -> ModelCard:
    card = ModelCard(model.name, _STARTED, parent=None if model.served == model.base else model.base)
    if model.info:
        card.max_model_len, card.task = model.info.context, model.info.task
    return card
