"""The fleet's state, for people, for Prometheus and for other routers."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from baton.request.commands import EngineStatus, Role
from baton.router.dispatch.pool import suited_for
from baton.router.members.engine import TOTALS, Engine
from baton.router.members.member import Member

# A field of `EngineStatus`: its metric's name after "baton_" or "baton_engine_", and its help.
_FIELDS = {
    "running": ("requests_running", "Requests that are being computed"),
    "waiting": ("requests_waiting", "Requests in a queue"),
    "leases": ("kv_leases", "Reservations for KV that is on its way"),
    "pages": ("kv_pages", "KV pages in all"),
    "pages_in_use": ("kv_pages_in_use", "KV pages held by requests or reservations"),
    "pages_cached": ("kv_pages_cached", "Idle KV pages, kept for their prefix"),
    "steps": ("steps", "Engine steps"),
    "preemptions": ("preemptions", "Requests that gave their pages up for lack of room"),
    "computed_tokens": ("computed_tokens", "Tokens that went through the model"),
    "cached_tokens": ("cached_tokens", "Tokens that were found in the prefix cache"),
    "generated_tokens": ("generated_tokens", "Tokens generated"),
    "kv_sent_tokens": ("kv_sent_tokens", "Tokens whose KV was sent to another engine"),
    "kv_received_tokens": ("kv_received_tokens", "Tokens whose KV came from another engine"),
}


class MemberState(Struct, kw_only=True):
    name: str
    kind: Literal["engine", "upstream"]
    state: Literal["starting", "up", "paused", "draining", "down"]
    trouble: str  # why it is out of service
    models: list[str]
    load: int
    permits: int  # held through this API worker
    role: Role | None = None
    backend: str | None = None
    kv_tokens: int | None = None
    status: EngineStatus | None = None


class FleetState(Struct, kw_only=True):
    strategy: str
    queued: int
    engines: list[MemberState]


def assigned_roles(engines: Sequence[Engine]) -> dict[str, Role]:
    """By name, those of one model's engines that have only one kind of work while prompts are split."""
    in_service = [engine for engine in engines if engine.state == "up"]
    prefill, decode = set(suited_for("prefill", in_service)), set(suited_for("decode", in_service))
    return {engine.name: "prefill" if engine in prefill else "decode" for engine in prefill ^ decode}


def describe_member(member: Member, assigned: Role | None) -> MemberState:
    state = MemberState(
        name=member.name,
        kind="upstream",
        state=member.state,
        trouble=member.trouble,
        models=member.model_names,
        load=member.load,
        permits=member.active,
    )
    if isinstance(member, Engine):
        state.kind, state.role, state.status = "engine", assigned or member.role, member.status
        if member.info:
            state.backend, state.kv_tokens = member.info.backend, member.info.kv_tokens
        if member.state == "up" and member.status and member.status.state == "paused":
            state.state = "paused"
    return state


def merged_status(engines: Sequence[Engine]) -> EngineStatus | None:
    """Several engines as one. None if none of them answers."""
    statuses = [engine.status for engine in engines if engine.status and engine.state in ("up", "draining")]
    if not statuses:
        return None
    best = min(statuses, key=lambda status: ("serving", "paused", "draining").index(status.state))
    return replace(best, **{field: sum(_read(engine, field) for engine in engines) for field in _FIELDS})


def metric_families(members: Sequence[Member], queued: int, departed: dict[str, int]) -> Iterator[Metric]:
    """Each figure once for the fleet and once for each engine. `departed` has the totals of removed engines."""
    engines = [member for member in members if isinstance(member, Engine)]
    proxied = sum(member.active for member in members if not isinstance(member, Engine))
    elsewhere = {**departed, "waiting": queued, "running": proxied}
    for field, (name, about) in _FIELDS.items():
        family = CounterMetricFamily if field in TOTALS else GaugeMetricFamily
        values = [(engine.name, _read(engine, field)) for engine in engines]
        yield family(f"baton_{name}", about, sum(value for _, value in values) + elsewhere.get(field, 0))
        yield _by_engine(family(f"baton_engine_{name}", about, labels=["engine"]), values)
    up = GaugeMetricFamily("baton_engine_up", "1 for an engine or upstream in service", labels=["engine"])
    yield _by_engine(up, [(member.name, member.state == "up") for member in members])
    permits = GaugeMetricFamily("baton_engine_permits_in_use", "Permits held through this process", labels=["engine"])
    yield _by_engine(permits, [(member.name, member.active) for member in members])


def _by_engine(family: CounterMetricFamily | GaugeMetricFamily, values: Iterable[tuple[str, int]]) -> Metric:
    for name, value in values:
        family.add_metric([name], value)
    return family


def _read(engine: Engine, field: str) -> int:
    if field in TOTALS:
        return engine.totals[field]
    return int(getattr(engine.status, field)) if engine.status else 0
