"""The live requests and sends of all front ends, and the replies that are due to each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from baton.backends.base import Draw
from baton.engine import scheduler
from baton.request.commands import Reply
from baton.request.errors import BatonError, Conflict
from baton.request.events import Failed, Logprob
from baton.wire import Peer

Outcome = tuple[int, Logprob | None]  # of one draw


class Job(scheduler.Sequence):
    """A sequence that a front end waits for. By itself it only fills the cache."""

    def __init__(self, peer: Peer, id: str, tokens: list[int]) -> None:
        super().__init__(tokens)
        self.peer = peer
        self.id = id
        self.live = True

    def draws(self, start: int, end: int) -> Sequence[Draw]:
        """One for each of the positions [start, end) that is at or past `first_output`."""
        return ()


class Jobs:
    """Every job ends through `end`, which is why each gets exactly one terminal reply."""

    def __init__(self, scheduler: scheduler.Scheduler[Job]) -> None:
        self.scheduler = scheduler
        self.replies: defaultdict[Peer, list[Reply]] = defaultdict(list)
        self._live: dict[tuple[Peer, str], Job] = {}

    def __len__(self) -> int:
        return len(self._live)

    def __iter__(self) -> Iterator[Job]:
        """Jobs may end meanwhile."""
        return iter(list(self._live.values()))

    def find(self, peer: Peer, id: str) -> Job | None:
        return self._live.get((peer, id))

    def register(self, job: Job) -> None:
        """It is counted and can be cancelled from now on. Adding it to the scheduler is a separate step."""
        if self._live.setdefault((job.peer, job.id), job) is not job:
            raise Conflict(f"the id {job.id!r} is in use already", param="id")

    def end(self, job: Job, reply: Reply) -> None:
        if job.live:
            job.live = False
            del self._live[job.peer, job.id]
            self.scheduler.remove(job)
            self.replies[job.peer].append(reply)

    def fail(self, job: Job, error: BatonError) -> None:
        self.end(job, Failed(job.id, error.to_problem()))
