"""The live requests and sends of all front ends, and the replies that are due to each."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from baton.engine.scheduler import Scheduler
from baton.engine.sequence import Sequence
from baton.engine.variants import Variant, Variants
from baton.request.commands import Reply
from baton.request.errors import BatonError, Conflict
from baton.request.events import Failed
from baton.wire import Peer


class Job(Sequence):
    """A sequence that a front end waits for."""

    def __init__(
        self,
        peer: Peer,
        id: str,
        tokens: list[int],
        variant: Variant,
        salt: str,
        call_id: Hashable = None,
        client: str = "",
        priority: int = 0,
    ) -> None:
        super().__init__(tokens, call_id, client, priority)
        self.peer = peer
        self.id = id
        self.live = True
        self.salt = salt
        self.use(variant)

    def use(self, variant: Variant) -> None:
        """It must hold no pages."""
        self.variant, self.adapter = variant, variant.adapter
        self.table.namespace = variant.fingerprint, self.salt


class Jobs:
    """Every job ends through `end`, which is why each gets exactly one terminal reply."""

    def __init__(self, scheduler: Scheduler[Job], variants: Variants) -> None:
        self.scheduler = scheduler
        self.variants = variants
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
