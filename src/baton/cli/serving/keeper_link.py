"""An API worker's side of the keeper: the keyring and the catalog that ask it."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from msgspec.structs import replace

from baton.api.allowances import OverLimit
from baton.api.catalog import Catalog, CatalogEntry
from baton.api.keyring import Keyring
from baton.api.keys import ApiKey
from baton.cli.serving.messages import Admit, Admitted, FromKeeper, HoldModel, Join, LetGo, ModelHeld, Settle, Standing
from baton.request.errors import Unavailable
from baton.router import Router
from baton.wire import AsyncConnection, PeerLost, Transport

# A client may send its next request to one worker before another has told the keeper that its last one ended.
_CROWDED_PAUSES = (0.02, 0.1)
_CONNECT_SECONDS = 60


class KeeperLink:
    def __init__(self, transport: Transport, address: str, on_standing: Callable[[Standing], None]) -> None:
        self.standing = Standing((), True, {}, False)
        self.changed = asyncio.Event()  # set, and replaced, at every `Standing`
        self._transport, self._address, self._on_standing = transport, address, on_standing
        self._connection: AsyncConnection[FromKeeper] | None = None
        self._open: dict[tuple[type, int], tuple[Admit | HoldModel, asyncio.Future[Any]]] = {}  # by the answer's type
        self._unsent: list[Settle | LetGo] = []

    async def run(self) -> NoReturn:
        """A keeper that has lost this worker, as after Ctrl-Z, has given back what it held. So it asks again."""
        lost = asyncio.Event()
        while True:
            lost.clear()
            try:
                opening = self._transport.open(self._address, FromKeeper, self._deliver, lambda _: lost.set(), None)
                self._connection = await opening
            except PeerLost:
                await asyncio.sleep(0.1)
                continue
            try:
                self._connection.post([Join(), *self._unsent, *(question for question, _ in self._open.values())])
                self._unsent = []
                await lost.wait()
            finally:
                self._connection.close()
                self._connection = None

    async def ask(self, question: Admit | HoldModel, answer_type: type) -> Any:
        answer = asyncio.get_running_loop().create_future()
        self._open[answer_type, question.call] = question, answer
        if self._connection:
            self._connection.post([question])
        return await answer

    def end(self, message: Settle | LetGo, answer_type: type) -> None:
        """Ends what `ask` began, if it did."""
        if self._open.pop((answer_type, message.call), None):
            if self._connection:
                self._connection.post([message])
            else:
                self._unsent.append(message)

    def _deliver(self, messages: list[FromKeeper]) -> None:
        for message in messages:
            if isinstance(message, Standing):
                self.standing = message
                self._on_standing(message)
                self.changed.set()
                self.changed = asyncio.Event()
            elif (asked := self._open.get((type(message), message.call))) and not asked[1].done():
                asked[1].set_result(message)


class KeptKeyring(Keyring):
    def __init__(self, link: KeeperLink) -> None:
        super().__init__()
        self._link = link

    async def admit(self, call_number: int, key: ApiKey) -> OverLimit | None:
        for pause in (0, *_CROWDED_PAUSES):
            await asyncio.sleep(pause)
            answer: Admitted = await self._link.ask(Admit(call_number, key), Admitted)
            if not (answer.over and answer.over.crowded):
                break
        return answer.over

    def settle(self, call_number: int, key: ApiKey, tokens: int) -> None:
        self._link.end(Settle(call_number, key, tokens), Admitted)


class KeptCatalog(Catalog):
    def __init__(self, entries: Sequence[CatalogEntry], link: KeeperLink, router: Router) -> None:
        super().__init__(entries)
        self._link, self._router = link, router

    @property
    def can_load(self) -> bool:
        """Whether a request could be served though no engine runs."""
        return not all(entry.stays for entry in self.entries.values())

    def note_adapters(self) -> None:
        """Call it before a model's engines go: an adapter that was loaded at run time comes back with them."""
        for name, info in self._router.models.items():
            if name in self.entries:
                self.entries[name] = replace(self.entries[name], adapters=tuple(info.adapters))

    async def hold(self, call_number: int, model: str) -> None:
        if (entry := self.entries.get(model)) is None:
            return
        if not (entry.stays and self._link.standing.models[model].phase == "loaded"):
            answer: ModelHeld = await self._link.ask(HoldModel(call_number, model), ModelHeld)
            if answer.problem:
                raise answer.problem.to_error()
        if model not in self._router.models:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CONNECT_SECONDS):
                    while model not in self._router.models:
                        await self._router.fleet.changed.wait()
                    return
            raise Unavailable(f"No engine of `{model}` has answered within {_CONNECT_SECONDS} s.")

    def release(self, call_number: int) -> None:
        self._link.end(LetGo(call_number), ModelHeld)
