"""Decides which models are loaded, and starts and stops their engines.

A model goes unloaded -> loading -> loaded -> unloading -> unloaded, and is never unloaded while a call holds it.
"""

import itertools
import logging
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar, cast

from baton.cli.serving.lineup import ServedModel
from baton.cli.serving.messages import ModelStanding, Phase
from baton.engine.config import EngineConfig
from baton.request.errors import BatonError, Overloaded, Unavailable
from baton.workers import Supervisor, Worker
from baton.workers.context import OUT_OF_MEMORY

H = TypeVar("H", bound=Hashable)
log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0  # after a failed load, requests get its reason for this long
_WEIGHTS_SHARE = 0.6  # of the free memory at the start; the rest is for KV caches and processes
_LOW_MEMORY_BYTES = 256 << 20


@dataclass(eq=False)
class _Slot(Generic[H]):
    model: ServedModel
    workers: Sequence[Worker]
    due_at_start: bool
    phase: Phase = "unloaded"
    addresses: dict[str, str] = field(default_factory=dict)
    weight_bytes: int | None = None  # of all its engines
    began_beside: int = 0  # bytes of weights that could have been unloaded when its load began
    room_beside: float = math.inf  # for such weights; finite from a load that ran out of memory until one that ends
    holders: set[H] = field(default_factory=set)
    waiters: dict[H, int] = field(default_factory=dict)  # each with its place in line
    used_at: float = 0.0
    failure: str | None = None
    retry_at: float = 0.0

    @property
    def engines(self) -> list[str]:
        return [worker.name for worker in self.workers]

    @property
    def sizer(self) -> str:
        return f"sizing-{self.workers[0].name}"

    @property
    def place_in_line(self) -> int:
        return -1 if self.due_at_start else next(iter(self.waiters.values()))


class Residency(Generic[H]):
    """`answer` is called once for each `hold`, unless its holder lets go first. Call `advance` after any change."""

    def __init__(
        self,
        supervisor: Supervisor,
        models: Sequence[ServedModel],
        workers: Mapping[str, Sequence[Worker]],
        max_weight_bytes: int | None,
        answer: Callable[[H, BatonError | None], None],
    ) -> None:
        self._supervisor, self._answer, self._limit = supervisor, answer, max_weight_bytes
        self._slots = {m.name: _Slot[H](m, workers[m.name], m.flags.load == "at-start") for m in models}
        self._arrivals = itertools.count()
        self._juggles = len(models) > 1 and not all(model.stays for model in models)
        self._budget = max_weight_bytes or (_WEIGHTS_SHARE * _free_memory() if self._juggles else math.inf)
        self._look_at = 0.0

    @property
    def started(self) -> bool:
        return not any(slot.due_at_start for slot in self._slots.values())

    def standing(self) -> dict[str, ModelStanding]:
        """An optional engine is listed once it can serve, so that no router takes a long load for an outage."""
        standings = {}
        for name, slot in self._slots.items():
            listed = slot.phase == "loaded" or not slot.workers[0].optional
            standings[name] = ModelStanding(slot.phase, slot.addresses if listed else {}, slot.failure)
        return standings

    def hold(self, holder: H, model: str) -> None:
        slot = self._slots[model]
        limit = slot.model.engine.max_running + slot.model.engine.max_waiting
        if slot.failure and time.monotonic() < slot.retry_at:
            self._answer(holder, _not_loaded(slot))
        elif slot.phase != "loaded" and len(slot.waiters) >= limit:
            self._answer(holder, Overloaded(f"{limit} requests wait for `{model}` to load already (--max-waiting)."))
        else:
            slot.waiters[holder] = next(self._arrivals)

    def let_go(self, holder: H) -> None:
        for slot in self._slots.values():
            slot.waiters.pop(holder, None)
            if holder in slot.holders:
                slot.holders.remove(holder)
                slot.used_at = time.monotonic()

    def advance(self) -> None:
        slots, now = self._slots.values(), time.monotonic()
        for slot in slots:
            self._follow_workers(slot)
        giving_way = self._load_wanted()
        for slot in slots:
            if slot.phase != "loaded":
                continue
            if slot in giving_way:  # its new requests wait, or a busy model would never make room
                if not slot.holders:
                    self._unload(slot, "another model needs its memory")
                continue
            self._admit_waiters(slot)
            if not slot.holders and now - slot.used_at >= slot.model.idle_seconds:
                self._unload(slot, f"it has been idle for {slot.model.idle_seconds:g} s")
        if self._juggles and now >= self._look_at:
            self._look_at = now + 2
            unused = [slot for slot in self._movable(None) if slot.phase == "loaded" and not slot.holders]
            if unused and _free_memory() < _LOW_MEMORY_BYTES:
                self._unload(min(unused, key=lambda slot: slot.used_at), "the machine is low on memory")

    def _follow_workers(self, slot: _Slot[H]) -> None:
        supervisor = self._supervisor
        if slot.phase == "unloading" and not any(name in supervisor for name in (*slot.engines, slot.sizer)):
            slot.phase = "unloaded"
        elif slot.phase == "unloaded" and slot.weight_bytes is None and slot.sizer in supervisor:
            if reason := supervisor.failure(slot.sizer):
                self._fail(slot, reason)
            elif (size := supervisor.info(slot.sizer)) is not None:
                slot.weight_bytes = size * len(slot.workers)
                supervisor.dismiss([slot.sizer])
        elif slot.phase == "loading":
            if reason := next(filter(None, map(supervisor.failure, slot.engines)), None):
                beside = max(slot.began_beside, _weight(self._movable(slot)))
                if OUT_OF_MEMORY in reason and beside:
                    slot.room_beside = beside - 1
                    self._stop_workers(slot)  # it is still wanted, so it tries again
                else:
                    self._fail(slot, reason)
            elif all(map(supervisor.info, slot.engines)):
                if not slot.due_at_start:
                    log.info("%s is loaded", slot.model.name)
                slot.phase, slot.due_at_start, slot.failure, slot.used_at = "loaded", False, None, time.monotonic()
                slot.room_beside = math.inf
                self._admit_waiters(slot)  # before any other model can ask it to give way

    def _load_wanted(self) -> list[_Slot[H]]:
        """In the order of their requests. Returns the models that must go before the next one fits."""
        slots = self._slots.values()
        wanted = [slot for slot in slots if slot.phase == "unloaded" and (slot.waiters or slot.due_at_start)]
        for slot in sorted(wanted, key=lambda slot: slot.place_in_line):
            if slot.weight_bytes is None and self._budget < math.inf:
                if slot.sizer not in self._supervisor:
                    target, config = "baton.cli.serving.sizing:run", slot.workers[0].config
                    self._start(slot, [Worker(slot.sizer, target, config, optional=True, stall_timeout=None)])
                continue
            present = [other for other in slots if other.phase in ("loading", "loaded")]
            movable = self._movable(slot)
            lacking = _weight([slot, *present]) - self._budget
            if self._limit and lacking > _weight(movable):
                size, limit = f"{slot.weight_bytes:,} bytes", f"--max-weight-bytes {self._limit}"
                self._fail(slot, f"its weights take {size}, and {limit} leaves no room beside the models that stay")
            elif (lacking := max(lacking, _weight(movable) - slot.room_beside)) > 0 and movable:
                return _least_missed(movable, lacking)
            elif any(other.phase == "unloading" for other in slots):
                break  # its memory is not free yet
            elif any(other.room_beside < math.inf for other in present):
                break  # those that made room for it would take it back
            else:
                self._load(slot, present)
        return []

    def _load(self, slot: _Slot[H], present: Sequence[_Slot[H]]) -> None:
        if not slot.due_at_start:
            log.info("loading %s", slot.model.name)
        beside = {slot, *present, *(other for other in self._slots.values() if other.due_at_start)}
        devices = [_config(worker).device for other in beside for worker in other.workers]
        workers = []
        for worker in slot.workers:
            # A model that loads later needs room for its KV cache too.
            shares = max(devices.count(_config(worker).device), 2 if self._juggles else 1)
            workers.append(replace(worker, config=replace(_config(worker), memory_shares=shares)))
        slot.phase, slot.began_beside = "loading", _weight(self._movable(slot))
        slot.addresses = self._start(slot, workers)

    def _start(self, slot: _Slot[H], workers: Sequence[Worker]) -> dict[str, str]:
        try:
            return self._supervisor.start(workers)
        except (OSError, BatonError) as error:
            if not workers[0].optional:
                raise
            self._fail(slot, f"cannot start its process: {error}")
            return {}

    def _admit_waiters(self, slot: _Slot[H]) -> None:
        waiters, slot.waiters = slot.waiters, {}
        slot.holders.update(waiters)
        for holder in waiters:
            self._answer(holder, None)

    def _fail(self, slot: _Slot[H], reason: str) -> None:
        if not slot.due_at_start:  # at the start, the banner tells of it
            log.error("%s could not be loaded: %s", slot.model.name, reason)
        slot.failure, slot.retry_at, slot.due_at_start = reason, time.monotonic() + _RETRY_SECONDS, False
        self._stop_workers(slot)
        slot.weight_bytes, slot.room_beside = None, math.inf  # its files and the memory may be others next time
        waiters, slot.waiters = slot.waiters, {}
        for holder in waiters:
            self._answer(holder, _not_loaded(slot))

    def _movable(self, beside: _Slot[H] | None) -> list[_Slot[H]]:
        others = [slot for slot in self._slots.values() if slot is not beside]
        return [slot for slot in others if slot.phase in ("loading", "loaded") and not slot.model.stays]

    def _unload(self, slot: _Slot[H], why: str) -> None:
        log.info("unloading %s: %s", slot.model.name, why)
        self._stop_workers(slot)

    def _stop_workers(self, slot: _Slot[H]) -> None:
        slot.phase, slot.addresses = "unloading", {}
        self._supervisor.dismiss([name for name in (*slot.engines, slot.sizer) if name in self._supervisor])


def _least_missed(slots: Sequence[_Slot[H]], lacking: float) -> list[_Slot[H]]:
    """Idle ones first, and of those the longest unused."""
    chosen = []
    for slot in sorted(slots, key=lambda slot: (slot.phase == "loading" or bool(slot.holders), slot.used_at)):
        if lacking > 0:
            chosen.append(slot)
            lacking -= slot.weight_bytes or 0
    return chosen


def _weight(slots: Sequence[_Slot[H]]) -> int:
    return sum(slot.weight_bytes or 0 for slot in slots)


def _not_loaded(slot: _Slot[H]) -> Unavailable:
    return Unavailable(f"The model `{slot.model.name}` could not be loaded: {slot.failure}", "model")


def _config(worker: Worker) -> EngineConfig:
    return cast(EngineConfig, worker.config)


def _free_memory() -> int:
    from baton.backends.host import usable_memory  # with numpy, which one model alone does without

    return usable_memory()
