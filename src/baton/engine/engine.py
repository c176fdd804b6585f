"""An engine's parts, put together, and its step."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from baton.backends import create_backend
from baton.backends.base import PAGE_TOKENS
from baton.checkpoints import open_checkpoint
from baton.engine.config import EngineConfig
from baton.engine.generation import Generation
from baton.engine.handoff import open_handoff
from baton.engine.handoff.sender import Send
from baton.engine.intake import Intake
from baton.engine.jobs import Job, Jobs
from baton.engine.model import describe, fingerprint
from baton.engine.pace import FIRST_STEP_TOKENS, paced
from baton.engine.pool import PagePool
from baton.engine.runner import Runner
from baton.engine.scheduler import Scheduler
from baton.engine.updates import WeightStore
from baton.request.commands import EngineState, EngineStatus
from baton.request.errors import BatonError, Conflict, SetupError

log = logging.getLogger(__name__)


class Engine:
    """One thread owns it. Others call `wake` when something that they did off the step loop is ready."""

    def __init__(self, config: EngineConfig, folder: Path, wake: Callable[[], None]) -> None:
        checkpoint = open_checkpoint(config.model)
        self._backend = backend = create_backend(config.backend, config.quantize, config.device, config.threads)
        self.store = WeightStore(folder / f"{config.name}.weights", checkpoint, backend, wake)
        self.weights, version = self.store.load_current()
        self.info = describe(config, backend, checkpoint, self.weights, version)
        self._pool = PagePool(self.info.kv_tokens // PAGE_TOKENS)
        try:
            self._runner = Runner(backend, self.weights.network, self._pool.size, self.info.vocab_size)
        except (MemoryError, OSError):
            raise SetupError(f"there is no memory for {self.info.kv_tokens} tokens; lower --kv-tokens") from None
        self._paces = config.step_tokens is None
        self.scheduler = Scheduler[Job](self._pool, config.step_tokens or FIRST_STEP_TOKENS, config.max_running)
        self.jobs = Jobs(self.scheduler)
        self.intake = Intake(self.jobs, self.info, config.max_running + config.max_waiting, wake)
        self.sender, self.receiver = open_handoff(config, folder, self.jobs, self._runner)
        self._steps = self._generated_tokens = 0

    def step(self, start_new: bool) -> bool:
        """False if there was nothing to do."""
        plan = self.scheduler.plan(start_new)
        if not plan.work:
            return False
        began = time.monotonic()
        outcomes = self._runner.run(plan)
        self.scheduler.commit(plan)
        self._steps += 1
        if self._paces:
            size, seconds = sum(end - start for _, start, end in plan.work), time.monotonic() - began
            self.scheduler.step_tokens = paced(self.scheduler.step_tokens, self._backend.step_tokens, size, seconds)
        for (job, _, _), drawn in zip(plan.work, outcomes, strict=True):
            if isinstance(job, Generation):
                try:
                    job.absorb(drawn)
                except BatonError as error:
                    self.jobs.fail(job, error)
                else:
                    self._report(job, began)
        return True

    def switch_weights(self, version: int) -> None:
        """No page outlives the weights that computed it. Live requests start over from their ids."""
        self.weights = self.store.commit(version)
        self._runner.use(self.weights.network)
        named = fingerprint(self.weights, version, self._backend, self.info.files)
        self.info = replace(self.info, fingerprint=named, weight_version=version)
        for job in self.jobs:
            if isinstance(job, Send):
                self.jobs.fail(job, Conflict("the sender's weights changed"))
            elif isinstance(job, Generation):
                job.start_over()
        while self.scheduler.running:
            self.scheduler.preempt_youngest()
        self.receiver.release_all()
        self._pool.forget_cached()
        log.info("serving weight version %d, fingerprint %s", version, named)

    def status(self, state: EngineState) -> EngineStatus:
        scheduler, pool = self.scheduler, self._pool
        return EngineStatus(
            state=state,
            fingerprint=self.info.fingerprint,
            weight_version=self.info.weight_version,
            running=len(scheduler.running),
            waiting=len(self.jobs) - len(scheduler.running),
            leases=len(self.receiver.reservations),
            pages=pool.size,
            pages_in_use=pool.size - pool.available,
            pages_cached=pool.cached,
            steps=self._steps,
            preemptions=scheduler.preemptions,
            computed_tokens=self._runner.computed_tokens,
            cached_tokens=scheduler.cached_tokens,
            generated_tokens=self._generated_tokens,
            kv_sent_tokens=self.sender.sent_tokens,
            kv_received_tokens=self.receiver.received_tokens,
        )

    def audit(self) -> None:
        leased = [held.table for held in self.receiver.reservations.values()]
        self._pool.audit([*(job.table for job in self.jobs), *leased])

    def close(self) -> None:
        self.intake.close()
        self.sender.close()
        self.receiver.close()

    def _report(self, generation: Generation, step_began: float) -> None:
        if not generation.started:
            if (started := generation.start(self.info, step_began)) is None:
                return
            self.jobs.replies[generation.peer].append(started)
        if tokens := generation.report():
            self._generated_tokens += len(tokens.token_ids)
            if tokens.finish:
                self.jobs.end(generation, tokens)
            else:
                self.jobs.replies[generation.peer].append(tokens)
