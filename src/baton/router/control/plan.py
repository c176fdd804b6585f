"""What the fleet should be like, kept where every API worker of a command sees it, a restarted one too."""

import asyncio
import contextlib
import fcntl
import hashlib
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Literal

import msgspec

from baton.request.errors import Conflict
from baton.request.revisions import Hold, Revision

MemberKind = Literal["engine", "upstream"]

_TURN_POLL_SECONDS = 0.02


class FleetPlan(msgspec.Struct):
    strategy: str
    sources: dict[str, MemberKind] = {}  # by URL
    strategy_changes: int = 0  # so that naming the same file again reloads it
    revisions: dict[str, dict[str, Revision]] = {}  # the newest ever seen: by model, then by adapter or `WEIGHTS`
    holds: dict[str, Hold] = {}  # by engine
    edits: int = 0

    def revision(self, model: str, item: str) -> Revision | None:
        return self.revisions.get(model, {}).get(item)


class SharedPlan:
    """In memory, and in a file of the command's private folder if there is one. Each copy restores the other."""

    def __init__(self, plan: FleetPlan, folder: str | None) -> None:
        self.current = plan  # as of the last `read` or `edit`
        self.on_change: Callable[[], None] = lambda: None
        self._data = msgspec.json.encode(plan)
        self._folder = Path(folder) if folder else None
        self._busy: set[str] = set()

    def read(self) -> FleetPlan:
        if not self._take_file() and self.current.edits:
            with self._locked("plan", fcntl.LOCK_EX):
                if not self._take_file():
                    self._write()
        return self.current

    @contextlib.contextmanager
    def edit(self) -> Iterator[FleetPlan]:
        """The block must not wait, because it holds the other workers' edits up."""
        with self._locked("plan", fcntl.LOCK_EX):
            self._take_file()
            plan = msgspec.json.decode(self._data, type=FleetPlan)
            yield plan
            plan.edits += 1
            self.current, self._data = plan, msgspec.json.encode(plan)
            self._write()
        self.on_change()

    @contextlib.contextmanager
    def alone(self, work: str) -> Iterator[None]:
        """Raise `Conflict` if any worker is at the same work."""
        with contextlib.ExitStack() as stack:
            try:
                if work in self._busy:
                    raise BlockingIOError
                stack.enter_context(self._locked(work, fcntl.LOCK_EX | fcntl.LOCK_NB))
            except BlockingIOError:
                raise Conflict(f"another {work} is in progress") from None
            self._busy.add(work)
            stack.callback(self._busy.remove, work)
            yield

    @contextlib.asynccontextmanager
    async def turn(self, model: str) -> AsyncIterator[None]:
        """Wait until no worker is changing or copying the model's weights or adapters."""
        with contextlib.ExitStack() as stack:
            while True:
                with contextlib.suppress(Conflict):
                    stack.enter_context(self.alone(f"change of {model}"))
                    break
                await asyncio.sleep(_TURN_POLL_SECONDS)
            self.read()
            yield

    def _take_file(self) -> bool:
        """False if the file is missing, or was restored from an older copy than this one."""
        if not self._folder:
            return True
        try:
            if (data := (self._folder / "plan.json").read_bytes()) == self._data:
                return True
        except OSError:
            return False
        if (plan := msgspec.json.decode(data, type=FleetPlan)).edits < self.current.edits:
            return False
        self.current, self._data = plan, data
        self.on_change()
        return True

    def _write(self) -> None:
        if self._folder:
            with contextlib.suppress(OSError):  # `read` tries again
                (self._folder / "plan.new").write_bytes(self._data)
                (self._folder / "plan.new").replace(self._folder / "plan.json")

    @contextlib.contextmanager
    def _locked(self, name: str, how: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._folder:
                path = self._folder / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.lock"
                with contextlib.suppress(FileNotFoundError):  # the folder is about to be made again
                    fcntl.flock(stack.enter_context(path.open("w")), how)
            yield
