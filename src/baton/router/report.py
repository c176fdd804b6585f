"""The fleet's state, for people, for Prometheus and for other routers."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from baton.request.commands import EngineInfo, EngineStatus, Role
from baton.request.revisions import WEIGHTS, Hold
from baton.router.dispatch.pool import suited_for
from baton.router.members.engine import Engine
from baton.router.members.fleet import Fleet
from baton.router.members.member import Member
from baton.router.members.monitor import TOTALS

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
    "drafted_tokens": ("drafted_tokens", "Tokens that were guessed ahead"),
    "accepted_tokens": ("accepted_tokens", "Guessed tokens that turned out right"),
    "evicted_tokens": ("evicted_tokens", "Tokens that left the prefix cache to make room"),
    "restored_tokens": ("restored_tokens", "Tokens whose KV was read from disk"),
}


class MemberState(Struct, kw_only=True):
    name: str
    kind: Literal["engine", "upstream"]
    state: Literal["starting", "up", "paused", "behind", "draining", "unloaded", "down"]
    trouble: str  # why it is out of service, or out of an adapter's
    models: list[str]
    load: int
    permits: int  # held through this API worker
    role: Role | None = None
    backend: str | None = None
    kv_tokens: int | None = None
    weights: str | None = None  # how they are held
    exact: bool | None = None
    adapters: list[str] = []
    status: EngineStatus | None = None


class ModelVersions(Struct):
    """What a model's engines must have in order to serve."""

    weight_version: int
    adapters: dict[str, int | None]  # each one's own version, if it has one


class FleetState(Struct, kw_only=True):
    strategy: str
    queued: int
    engines: list[MemberState]
    models: dict[str, ModelVersions]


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
            state.weights, state.exact = member.info.weights, member.info.exact
            state.adapters = [name for name in member.info.adapters if member.serves(name)]
        state.trouble = member.trouble or "; ".join(map(member.gap, member.lacking()))
        if member.state == "up" and member.status and member.status.state == "paused":
            state.state = "paused"
    return state


def describe_revisions(fleet: Fleet, info: EngineInfo) -> ModelVersions:
    versions = {item: revision.version for item, revision in fleet.plan.current.revisions.get(info.model, {}).items()}
    version = versions.get(WEIGHTS)
    adapters = {name: versions.get(name) for name in info.adapters}
    return ModelVersions(info.weight_version if version is None else version, adapters)


def merged_status(fleet: Fleet, model: str) -> EngineStatus | None:
    """A model's engines as one, with the best that any of them has. None if none of them answers."""
    engines = fleet.serving(model)
    answering = [(e, e.status) for e in engines if e.status and e.state in ("up", "behind", "draining")]
    if not answering:
        return None
    order = ("serving", "paused", "draining")
    engine, best = min(answering, key=lambda pair: (WEIGHTS in pair[0].lacking(), order.index(pair[1].state)))
    revisions = dict(best.revisions)
    for _, status in answering:
        revisions |= {
            n: new for n, new in status.revisions.items() if n != WEIGHTS and new.newer_than(revisions.get(n))
        }
    last = max((each.hold for each in engines), key=lambda hold: hold.stamp)
    hold = last if all(each.hold.state == last.state for each in engines) else Hold(stamp=last.stamp)
    sums = {field: sum(_read(each, field) for each in engines) for field in _FIELDS}
    return replace(best, revisions=revisions, newest=engine.lacking().get(WEIGHTS), hold=hold, **sums)


def metric_families(fleet: Fleet) -> Iterator[Metric]:
    """Each figure once for the fleet and once for each engine."""
    members, engines = list(fleet.members.values()), fleet.engines
    proxied = sum(member.active for member in members if not isinstance(member, Engine))
    elsewhere = {**fleet.departed, "waiting": len(fleet.queue), "running": proxied}
    for field, (name, about) in _FIELDS.items():
        family = CounterMetricFamily if field in TOTALS else GaugeMetricFamily
        values: dict[Member, int] = {engine: _read(engine, field) for engine in engines}
        yield family(f"baton_{name}", about, sum(values.values()) + elsewhere.get(field, 0))
        yield _by_engine(name, about, values, family)
    yield _by_engine("up", "1 for an engine or upstream in service", {m: m.state == "up" for m in members})
    yield _by_engine("permits_in_use", "Permits held through this process", {m: m.active for m in members})
    behind = "How many of the fleet's weights and adapters an engine lacks"
    yield _by_engine("behind", behind, {engine: len(engine.lacking()) for engine in engines})
    versions: dict[Member, int] = {engine: engine.status.weight_version for engine in engines if engine.status}
    yield _by_engine("weight_version", "The weight version that an engine has", versions)
    current = GaugeMetricFamily("baton_weight_version", "The fleet's current weight version", labels=["model"])
    for model, info in fleet.models.items():
        current.add_metric([model], describe_revisions(fleet, info).weight_version)
    yield current


def _by_engine(
    name: str,
    about: str,
    values: dict[Member, int],
    kind: type[CounterMetricFamily | GaugeMetricFamily] = GaugeMetricFamily,
) -> Metric:
    family = kind(f"baton_engine_{name}", about, labels=["engine", "model"])
    for member, value in values.items():
        family.add_metric([member.name, member.model if isinstance(member, Engine) else ""], value)
    return family


def _read(engine: Engine, field: str) -> int:
    if field in TOTALS:
        return engine.totals[field]
    return int(getattr(engine.status, field)) if engine.status else 0
