"""What a front end asks of an engine, and the answers.

An engine obeys one front end's commands in order. A command with an `id` gets exactly one reply with that id:
the one named in its docstring, or `Failed`. The sender chooses ids, and never reuses one.
"""

from typing import Literal

from msgspec import Struct

from baton.request.events import Failed, Started, Tokens
from baton.request.generation import Request

Role = Literal["both", "prefill", "decode"]
EngineState = Literal["serving", "paused", "draining"]
Task = Literal["generate", "embed", "rerank"]


class Message(Struct, frozen=True, array_like=True, tag=True):
    """Laid out like the events, so that commands and replies each decode as one union."""


class Lease(Struct, frozen=True):
    """Room in one engine for the KV of token positions [begin, end). Whoever has it may fill that room."""

    name: str
    secret: str
    addresses: list[str]  # of the receiver's KV sockets
    fingerprint: str
    begin: int  # the receiver has all before this already; begin == end leaves nothing to send
    end: int


class EngineInfo(Struct, frozen=True, kw_only=True):
    """Constant until the weights or the adapters change."""

    name: str
    model: str
    role: Role
    fingerprint: str
    weight_version: int
    backend: str  # for people, such as "cpu, avx2, 2 threads"
    context: int  # bounds len(prompt) + max_tokens, and never exceeds kv_tokens
    kv_tokens: int
    vocab_size: int  # ids from here on are refused
    eos_token_ids: list[int]
    files: dict[str, str]  # the checkpoint's tokenizer, template and generation files, by name
    task: Task = "generate"  # the other two take only pooled requests
    weights: str = "as stored"  # for people: how the weights are held
    exact: bool = True  # False if a self-check found that this device's bits depend on the batch
    adapters: dict[str, str] = {}  # each one's name and fingerprint


class EngineStatus(Struct, frozen=True, kw_only=True):
    """Counted over all of an engine's front ends. The step loop answers, so an answer shows that steps advance."""

    state: EngineState
    fingerprint: str
    weight_version: int
    running: int
    waiting: int
    leases: int
    pages: int
    pages_in_use: int  # held by requests or leases
    pages_cached: int  # idle, and kept for their prefix
    # Totals since the engine started.
    steps: int
    preemptions: int
    computed_tokens: int
    cached_tokens: int
    generated_tokens: int
    kv_sent_tokens: int
    kv_received_tokens: int
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of those drafted
    evicted_tokens: int = 0  # from the prefix cache, to make room
    restored_tokens: int = 0  # from disk


class Generate(Message, frozen=True):
    """The replies are the request's events, under its id.

    A full queue refuses with `Overloaded`, but never a request that is under way (it has output or a lease), and only
    choice 0 of a prompt. The router then cancels the other choices, so they are admitted together or not at all.
    """

    request: Request
    lease: str | None = None  # the name of one that ends here, keeping what arrived; an unknown one is ignored


class Cancel(Message, frozen=True):
    """Ends a live request (with finish "cancelled") or `RemoteSend` (with `Failed`). It has no reply of its own."""

    id: str


class PrepRecv(Message, frozen=True):
    """Reserve room for the KV of `tokens`: `Reserved`, or at once `Overloaded` (no room) or `Conflict` (name taken)."""

    id: str
    name: str
    tokens: list[int]  # (prompt + output)[:end]
    adapter: str = ""  # with the salt, the request's namespace in the prefix cache
    cache_salt: str = ""


class RemoteSend(Message, frozen=True):
    """Compute the KV of `tokens` and send it from position `begin` on. `Done` once the receiver holds it."""

    id: str
    tokens: list[int]  # (prompt + output)[:end]
    begin: int
    lease: Lease
    adapter: str = ""
    cache_salt: str = ""


class Release(Message, frozen=True):
    """End a lease, if it is live. What finished sends brought stays cached. `Done`."""

    id: str
    name: str


class Drain(Message, frozen=True):
    """End live requests with `Draining` and refuse new ones, until `Resume`. `RemoteSend` still works. `Done`."""

    id: str


class Pause(Message, frozen=True):
    """Start no request until `Resume`; new ones wait in the queue. `Done` once nothing runs."""

    id: str
    finish_running: bool = True  # otherwise running requests stand still


class Resume(Message, frozen=True):
    """Undo `Pause` and `Drain`. `Done`."""

    id: str


class UploadWeights(Message, frozen=True):
    """The next piece of one safetensors file, for `StageWeights`. Offset 0 begins a new file. `Done`."""

    id: str
    offset: int
    data: bytes


class StageWeights(Message, frozen=True):
    """Check and load new weights beside the old ones, which go on serving. `Done`."""

    id: str
    folder: str | None = None  # on the engine's host, free to change after the reply; None takes the uploaded file


class UpdateWeights(Message, frozen=True):
    """Serve the staged weights. `Described`, with the new fingerprint. A paused engine stays paused."""

    id: str
    version: int
    finish_running: bool = True  # otherwise running requests go on under the new weights, and say `Started` again


class DiscardWeights(Message, frozen=True):
    """Forget uploaded and staged weights, because another engine refused them. `Done`."""

    id: str


class LoadAdapter(Message, frozen=True):
    """Serve a PEFT folder or hub name as the adapter `name`, in place of one of that name. `Described`."""

    id: str
    name: str
    path: str


class UnloadAdapter(Message, frozen=True):
    """`Described`."""

    id: str
    name: str


class GetInfo(Message, frozen=True):
    """`Described`."""

    id: str


class GetStatus(Message, frozen=True):
    """`Measured`."""

    id: str


class Done(Message, frozen=True):
    id: str


class Reserved(Message, frozen=True):
    id: str
    lease: Lease


class Described(Message, frozen=True):
    id: str
    info: EngineInfo


class Measured(Message, frozen=True):
    id: str
    status: EngineStatus


Command = (
    Generate
    | Cancel
    | PrepRecv
    | RemoteSend
    | Release
    | Drain
    | Pause
    | Resume
    | UploadWeights
    | StageWeights
    | UpdateWeights
    | DiscardWeights
    | GetInfo
    | GetStatus
)
Reply = Started | Tokens | Failed | Done | Reserved | Described | Measured
