"""What passes between the command's own process and its API workers. A `call` is a `Call.number`."""

from typing import Literal

from msgspec import Struct

from baton.api.allowances import OverLimit
from baton.api.catalog import CatalogEntry
from baton.api.keys import ApiKey
from baton.api.settings import HttpSettings
from baton.request.errors import Problem
from baton.wire import TransportName

Phase = Literal["unloaded", "loading", "loaded", "unloading"]


class ApiWorkerConfig(Struct, frozen=True, kw_only=True):
    keeper: str  # its address
    entries: list[CatalogEntry]  # none for one model that stays: its engine says what it is
    transport: TransportName
    encrypt: bool
    strategy: str
    health_timeout: float
    folder: str
    engine_key: str | None  # for servers that are added at run time
    sampling_defaults: str | None
    model_defaults: dict[str, str | None]
    http: HttpSettings


class Join(Struct, frozen=True, tag=True):
    """A worker's first message. It gets `Standing` now, and again at every change."""


class Admit(Struct, frozen=True, tag=True):
    """Count a call against its key's limits: `Admitted`."""

    call: int
    key: ApiKey


class Settle(Struct, frozen=True, tag=True):
    call: int
    key: ApiKey
    tokens: int


class HoldModel(Struct, frozen=True, tag=True):
    """Load a model if need be, and keep it until `LetGo`: `ModelHeld`."""

    call: int
    model: str


class LetGo(Struct, frozen=True, tag=True):
    call: int


class Admitted(Struct, frozen=True, tag=True):
    call: int
    over: OverLimit | None


class ModelHeld(Struct, frozen=True, tag=True):
    call: int
    problem: Problem | None


class ModelStanding(Struct, frozen=True):
    phase: Phase
    engines: dict[str, str]  # the address of each that runs
    failure: str | None  # of its last load


class Standing(Struct, frozen=True, tag=True):
    keys: tuple[ApiKey, ...]
    keys_required: bool
    models: dict[str, ModelStanding]
    started: bool  # each model that loads at the start has loaded, or has failed


ToKeeper = Join | Admit | Settle | HoldModel | LetGo
FromKeeper = Admitted | ModelHeld | Standing
