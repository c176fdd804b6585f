"""The front ends of all the models that a router has, by the names that clients know."""

import asyncio
from collections.abc import Mapping

from baton.frontend.frontend import Frontend, ModelNotFound
from baton.frontend.options import Options
from baton.request.commands import EngineInfo
from baton.request.errors import InvalidRequest, Unavailable
from baton.router import Router


class Frontends:
    """A `Frontend` is built on first use.

    A model that is in `model_defaults` has those in place of `defaults`. Under either, a chat gets the sampling
    settings of the model's generation_config.json, unless `generation_config` is false.
    """

    def __init__(
        self,
        router: Router,
        defaults: Options | None = None,
        model_defaults: Mapping[str, Options] | None = None,
        generation_config: bool = True,
    ) -> None:
        self.router = router
        self._defaults = defaults or Options()
        self._model_defaults = model_defaults or {}
        self._generation_config = generation_config
        self._built: dict[str, Frontend] = {}
        self._building = asyncio.Lock()

    @property
    def served(self) -> dict[str, EngineInfo]:
        """By name: the models, and then each adapter with its base."""
        models = self.router.models
        return models | {name: info for info in models.values() for name in info.adapters if name not in models}

    async def get(self, name: str | None = None, client: str = "", cache_group: str = "") -> Frontend:
        """No name means the only model. Raises `NotFound`, or `Unavailable` while there is none."""
        info = self.info(name)
        if len(self._built) > 1 or info.model not in self._built:
            self.forget_unloaded()
        frontend = self._built.get(info.model)
        if frontend is None or frontend.info.files != info.files:
            frontend = await asyncio.shield(self._build(info))  # a client that leaves does not waste the work
        return frontend.view(info, name if name and name != info.model else "", client, cache_group)

    def forget_unloaded(self) -> None:
        for model in self._built.keys() - self.router.models.keys():
            del self._built[model]

    async def _build(self, info: EngineInfo) -> Frontend:
        async with self._building:
            if info.model not in self._built or self._built[info.model].info.files != info.files:
                defaults = self._model_defaults.get(info.model, self._defaults)
                built = await asyncio.to_thread(Frontend, self.router, info, defaults, self._generation_config)
                self._built[info.model] = built
            return self._built[info.model]

    def info(self, name: str | None) -> EngineInfo:
        served = self.served
        if name and name in served:
            return served[name]
        if not served:
            raise Unavailable("No engine is ready yet.")
        listed = ", ".join(f"`{model}`" for model in served)
        if name:
            raise ModelNotFound(f"The model `{name[:200]}` does not exist. This server has {listed}.", "model")
        if len({info.model for info in served.values()}) > 1:
            raise InvalidRequest(f"`model` is required, since this server has {listed}.", "model")
        return next(iter(served.values()))
