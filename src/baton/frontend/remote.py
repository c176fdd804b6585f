"""A front end in this process, over Baton servers elsewhere."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from baton.frontend.frontend import Frontend
from baton.frontend.frontends import Frontends
from baton.request.errors import InvalidRequest, Unavailable
from baton.router import Router, RouterSettings

_CONNECT_SECONDS = 15


@contextlib.asynccontextmanager
async def remote_frontend(
    urls: Sequence[str], model: str | None, api_key: str | None, cluster_key: str | None
) -> AsyncIterator[Frontend]:
    async with Router(RouterSettings(api_key=api_key, cluster_key=cluster_key)) as router:
        for url in urls:
            router.add_engine(url)
        try:
            await asyncio.wait_for(router.ready(), _CONNECT_SECONDS)
        except TimeoutError:
            reasons = "".join(f"; {member.trouble}" for member in router.fleet.members.values())
            raise Unavailable(f"no engine is in service at {', '.join(urls)}{reasons}") from None
        offered = {engine.model for engine in router.fleet.engines if engine.model}
        if not model and len(offered) > 1:
            raise InvalidRequest(f"a model must be named, since the servers have {', '.join(sorted(offered))}", "model")
        for name in offered & {model} if model else offered:  # a server may load it only on demand
            await router.wait_for(name)
        # A trainer must know the distribution that it sampled from, so a model's own filters stay off.
        yield await Frontends(router, generation_config=False).get(model)
