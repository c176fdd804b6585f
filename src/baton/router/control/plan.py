"""What control routes can change, kept where every API worker of a command sees it."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

import msgspec

from baton.request.errors import Conflict
from baton.router.members.fleet import Kind


class FleetPlan(msgspec.Struct):
    strategy: str
    sources: dict[str, Kind] = {}  # by URL
    strategy_changes: int = 0  # so that naming the same file again reloads it


class SharedPlan:
    """In memory for one process; in a file of the command's private folder for several."""

    def __init__(self, plan: FleetPlan, folder: str | None) -> None:
        self._data = msgspec.json.encode(plan)
        self._folder = Path(folder) if folder else None
        self._busy: set[str] = set()

    def read(self) -> FleetPlan:
        if self._folder:
            with contextlib.suppress(FileNotFoundError):
                self._data = (self._folder / "plan.json").read_bytes()
        return msgspec.json.decode(self._data, type=FleetPlan)

    @contextlib.contextmanager
    def edit(self) -> Iterator[FleetPlan]:
        """The block must not wait, because it holds the other workers' edits up."""
        with self._locked("plan", fcntl.LOCK_EX):
            plan = self.read()
            yield plan
            self._data = msgspec.json.encode(plan)
            if self._folder:
                (self._folder / "plan.new").write_bytes(self._data)
                (self._folder / "plan.new").replace(self._folder / "plan.json")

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

    @contextlib.contextmanager
    def _locked(self, name: str, how: int) -> Iterator[None]:
        if not self._folder:
            yield
            return
        with (self._folder / f"{name}.lock").open("w") as file:
            fcntl.flock(file, how)
            yield
