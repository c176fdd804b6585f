"""From a request's `model` to a model that is loaded and that its key may use."""

from dataclasses import dataclass

from baton.api.endpoint import Call, Spent
from baton.frontend.frontend import ModelNotFound
from baton.request.commands import EngineInfo
from baton.request.errors import Forbidden, InvalidRequest, Unavailable
from baton.router import Router


@dataclass(frozen=True)
class ModelName:
    """One value that `model` can have."""

    name: str
    served: str  # `name`, or what it is an alias of
    base: str  # `served`, or the model that it is an adapter of
    info: EngineInfo | None  # the base's, unless it is not loaded


def model_names(router: Router, call: Call) -> list[ModelName]:
    """Those that the call's key may use."""
    return [name for name in _all_names(router, call).values() if call.may_use(name.served)]


def find_model(router: Router, call: Call, name: str | None) -> ModelName:
    """It loads nothing. No name means the only model that the key may use."""
    known = _all_names(router, call)
    if (found := known.get(name or "")) and call.may_use(found.served):
        return found
    if not known:
        raise Unavailable("No engine is ready yet.")
    allowed = [other for other in known.values() if call.may_use(other.served)]
    listed = ", ".join(f"`{other.name}`" for other in allowed) or "no model"
    has = f"server has {listed}" if call.key.models is None else f"key may use {listed}"
    if found or not (name or allowed):
        raise Forbidden(f"This key may not use `{name or 'any model here'}`. This {has}.", "model")
    if name:
        raise ModelNotFound(f"The model `{name[:200]}` does not exist. This {has}.", "model")
    choices = [other for other in allowed if other.name == other.base] or allowed
    if len(choices) > 1:
        raise InvalidRequest(f"`model` is required, since this {has}.", "model")
    return choices[0]


async def use_model(router: Router, call: Call, name: str | None) -> str:
    """The served name of a model or adapter. It is loaded by now, and stays so until the call ends."""
    found = find_model(router, call, name)
    call.spent = call.spent or Spent(found.served)
    await call.catalog.hold(call.number, found.base)
    return found.served


def _all_names(router: Router, call: Call) -> dict[str, ModelName]:
    loaded, entries = router.models, call.catalog.entries
    names: dict[str, ModelName] = {}
    for base in [*entries, *(name for name in loaded if name not in entries)]:
        info, entry = loaded.get(base), entries.get(base)
        names[base] = ModelName(base, base, base, info)
        for alias in entry.aliases if entry else ():
            names[alias] = ModelName(alias, base, base, info)
        for adapter in info.adapters if info else entries[base].adapters:
            names.setdefault(adapter, ModelName(adapter, adapter, base, info))
    return names
