"""An engine's parts, put together, and its step."""

import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path

from msgspec.structs import replace

from baton.backends import create_backend
from baton.backends.base import Launched
from baton.checkpoints import open_checkpoint
from baton.engine.config import EngineConfig
from baton.engine.disk import DiskTier
from baton.engine.fingerprint import fingerprint
from baton.engine.generation import GenerateJob
from baton.engine.handoff import open_handoff
from baton.engine.intake import Intake
from baton.engine.jobs import Job, Jobs
from baton.engine.model import describe
from baton.engine.pace import Costs
from baton.engine.plan import StepRules
from baton.engine.pool import PagePool
from baton.engine.runner import Runner
from baton.engine.scheduler import Scheduler
from baton.engine.updates import WeightStore
from baton.engine.variants import Variant, Variants
from baton.models import check_architecture
from baton.request.commands import EngineState, EngineStatus
from baton.request.errors import Conflict, NotFound

log = logging.getLogger(__name__)


class EngineCore:
    """One thread owns it. Others call `wake` when something that they did off the step loop is ready."""

    def __init__(self, config: EngineConfig, folder: Path, wake: Callable[[], None]) -> None:
        checkpoint = open_checkpoint(config.model, check_architecture)
        self._backend = backend = create_backend(config.backend, config.quantize, config.device, config.threads)
        backend.require_room(checkpoint)
        self.store = WeightStore(folder / f"{config.name}.weights", checkpoint, backend, wake, config.context)
        self.weights, version = self.store.load_current()
        network = self.weights.network
        self.info, size = describe(config, backend, checkpoint, self.weights, version)
        self._pool = PagePool(*size, on_evict=self._count_eviction)
        self._runner = Runner(backend, network, *size, self.info.vocab_size)
        self._variants = Variants(backend, self._runner, network, Variant("", self.info.fingerprint, version), wake)
        for name, path in config.adapters.items():
            self._variants.load(name, path)
        self.info = replace(self.info, adapters=self._variants.fingerprints)
        shape = network.cache_shape
        rules = StepRules(
            step_tokens=config.step_tokens or backend.step_tokens,
            max_running=config.max_running,
            paced=config.step_tokens is None,
            speculate=config.speculate == "auto",
            costs=Costs.of(network),
            longest_span=backend.step_tokens if shape.has_windows else StepRules.longest_span,
            whole_spans=not shape.layers,
            recurrent=shape.is_recurrent,
        )
        self.scheduler = Scheduler[Job](self._pool, rules)
        self.jobs = Jobs(self.scheduler, self._variants)
        self._disk = None
        if config.kv_disk and shape.layers:
            self._disk = DiskTier(config.kv_disk, config.kv_disk_bytes, self.scheduler, self._runner, wake)
        enter = self._disk.restore if self._disk else self.scheduler.add
        self.intake = Intake(self.jobs, self.info, config.max_running + config.max_waiting, enter, wake)
        self.sender, self.receiver = open_handoff(config, folder, self.jobs, self._runner)
        self.on_progress: Callable[[], None] | None = None  # called within a long step; it may only ask for `status`
        self._under_way: tuple[Launched, float] | None = None  # a step, and when it began
        self._generated_tokens = self._evicted_tokens = 0

    def poll(self) -> None:
        """Take in the guides, adapters and prefixes that have become ready."""
        self.intake.poll()
        self._variants.poll(self._adapter_changed)
        if self._disk:
            self._disk.poll()

    def step(self, start_new: bool) -> bool:
        """False if there was nothing to do. A device with a queue gets each step before the last one has ended."""
        scheduler, executor = self.scheduler, self._runner.executor
        step, began = scheduler.plan(start_new), time.monotonic()
        launched = executor.launch(step, self.on_progress) if step else None
        finished = self.finish_step()
        if launched:
            scheduler.set_wants()
            launched.serve()
            self._under_way = launched, began
            # A send's thread reads all that counts as computed, which includes what a step is to copy or fill.
            if self.sender.active or not (executor.queues and scheduler.may_plan_ahead):
                self.finish_step()
        self._report(scheduler.latest.unready, began)
        return bool(launched or finished or scheduler.latest.unready)

    def finish_step(self) -> bool:
        """Wait for the one that is under way, if any, and report its tokens."""
        if self._under_way is None:
            return False
        (launched, began), self._under_way = self._under_way, None
        self._report(self.scheduler.commit(*launched.wait()).works, began)
        return True

    def switch_weights(self, version: int) -> None:
        """No page outlives the weights that computed it. Live requests start over from their ids."""
        self.finish_step()
        self.weights = self.store.commit(version)
        network = self.weights.network
        self._runner.use(network)
        named = fingerprint(self.weights.content_hash, version, network, self._backend.identity, self.info.files)
        self._variants.rebase(network, Variant("", named, version))
        self.info = replace(self.info, fingerprint=named, weight_version=version, adapters=self._variants.fingerprints)
        self._start_over(list(self.jobs))
        self.receiver.release_all()
        self._pool.forget_cached()
        log.info("serving weight version %d, fingerprint %s", version, named)

    def load_adapter(self, name: str, path: str, version: int | None = None) -> Future[None]:
        """Done once it serves. It replaces one of the same name, whose live requests start over from their ids."""
        return self._variants.begin_loading(name, path, version)

    def unload_adapter(self, name: str) -> None:
        self._variants.unload(name)
        self.info = replace(self.info, adapters=self._variants.fingerprints)
        for job in self.jobs:
            if job.adapter == name:
                self.jobs.fail(job, NotFound(f"the adapter {name!r} was unloaded", param="model"))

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
            steps=scheduler.steps,
            preemptions=scheduler.preemptions,
            computed_tokens=scheduler.computed_tokens,
            cached_tokens=scheduler.cached_tokens,
            generated_tokens=self._generated_tokens,
            kv_sent_tokens=self.sender.sent_tokens,
            kv_received_tokens=self.receiver.received_tokens,
            drafted_tokens=scheduler.drafted_tokens,
            accepted_tokens=scheduler.accepted_tokens,
            restored_tokens=self._disk.restored_tokens if self._disk else 0,
            evicted_tokens=self._evicted_tokens,
        )

    def audit(self) -> None:
        leased = [held.table for held in self.receiver.reservations.values()]
        self._pool.audit([*(job.table for job in self.jobs), *leased, *(self._disk.tables if self._disk else ())])

    def close(self) -> None:
        self.intake.close()
        if self._disk:
            self._disk.close()
        self._variants.close()
        self.sender.close()
        self.receiver.close()

    def _count_eviction(self, tokens: int) -> None:
        self._evicted_tokens += tokens

    def _adapter_changed(self, name: str) -> None:
        self.info = replace(self.info, adapters=self._variants.fingerprints)
        variant = self._variants.find(name)
        self._start_over([job for job in self.jobs if job.adapter == name and job.variant != variant])

    def _start_over(self, jobs: list[Job]) -> None:
        for job in reversed(jobs):  # so that a call's oldest ends up first in its queue
            if not isinstance(job, GenerateJob):
                self.jobs.fail(job, Conflict("the sender's weights changed"))
                continue
            if job in self.scheduler.running:
                self.scheduler.preempt(job)
            job.start_over(self._variants.find(job.adapter))

    def _report(self, jobs: Iterable[Job], step_began: float) -> None:
        replies, disk = self.jobs.replies, self._disk
        for job in jobs:
            if not (isinstance(job, GenerateJob) and job.live):
                continue
            if job.error:
                self.jobs.fail(job, job.error)
                continue
            started = None if job.started else job.start(self.info.name, step_began)
            if started:
                replies[job.peer].append(started)
            tokens = job.report() if job.started else None
            if disk and (started or (tokens and tokens.finish)):
                disk.keep(job)
            if tokens:
                self._generated_tokens += len(tokens.token_ids)
                if tokens.finish:
                    self.jobs.end(job, tokens)
                else:
                    replies[job.peer].append(tokens)
