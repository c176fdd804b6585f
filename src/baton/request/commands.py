"""What a front end asks of an engine, and the answers.

An engine obeys one front end's commands in order. A command with an `id` gets exactly one reply with that id:
the one named in its docstring, or `Failed`. The sender chooses ids, and never reuses one.
"""

from typing import Literal

from msgspec import Struct

from baton.request.events import Failed, Started, Tokens
from baton.request.generation import GuideSource, Request
from baton.request.revisions import EngineState as EngineState
from baton.request.revisions import Hold, Revision

Role = Literal["both", "prefill", "decode"]
Task = Literal["generate", "embed", "rerank"]

UPLOAD = "upload.safetensors"


class Message(Struct, frozen=True, array_like=True, tag=True):
    """Laid out like the events, so that commands and replies each decode as one union."""


class KvLease(Struct, frozen=True):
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
    revisions: dict[str, Revision] = {}  # as in `EngineStatus`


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
    # What its next request would get: its weights, and by name the adapters that were loaded or unloaded at run time.
    revisions: dict[str, Revision] = {}
    newest: Revision | None = None  # weights that it knows of and does not have
    hold: Hold = Hold()


class Generate(Message, frozen=True):
    """The replies are the request's events, under its id.

    A full queue refuses with `Overloaded`, but never a request that is under way (it has output or a lease), and only
    choice 0 of a prompt. The router then cancels the other choices, so they are admitted together or not at all.
    """

    request: Request
    lease: str | None = None  # the name of one that ends here, keeping what arrived; an unknown one is ignored
    shares: list[str] = []  # the ids of those that complete the request


class Share(Message, frozen=True):
    """One large part of several requests, kept for this front end until `Unshare`. It has no reply."""

    id: str
    prompt: list[int] | None = None
    stop_token_ids: list[int] | None = None
    logit_bias: dict[int, float] | None = None
    guide: GuideSource | None = None


class Unshare(Message, frozen=True):
    """It has no reply."""

    id: str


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
    lease: KvLease
    adapter: str = ""
    cache_salt: str = ""


class Release(Message, frozen=True):
    """End a lease, if it is live. What finished sends brought stays cached. `Done`."""

    id: str
    name: str


class Drain(Message, frozen=True):
    """End live requests with `Draining` and refuse new ones, until `Resume`. `RemoteSend` still works. `Done`."""

    id: str
    stamp: int = 0


class Pause(Message, frozen=True):
    """Start no request until `Resume`; new ones wait in the queue. `Done` once nothing runs."""

    id: str
    finish_running: bool = True  # otherwise running requests stand still
    stamp: int = 0


class Resume(Message, frozen=True):
    """Undo `Pause` and `Drain`. `Done`."""

    id: str
    stamp: int = 0


def hold_of(command: Drain | Pause | Resume, last: Hold) -> Hold:
    """A command that is older than the last changes nothing, and a pause does not end a drain."""
    if 0 < command.stamp < last.stamp:
        return last
    if isinstance(command, Pause) and last.state != "draining":
        return Hold("paused", command.finish_running, command.stamp)
    return Hold("serving" if isinstance(command, Resume) else "draining", True, command.stamp)


class Remind(Message, frozen=True):
    """What the engine has missed, or lost in a restart. It shows both in its status. `Done`, at once."""

    id: str
    hold: Hold | None = None
    newest: Revision | None = None  # of the weights


class UploadWeights(Message, frozen=True):
    """The next piece of a file, for `StageWeights` or `LoadAdapter`. Offset 0 begins the file. `Done`.

    `update` ties the commands of one update together. An engine that has missed one of them answers `UpdateLost`.
    """

    id: str
    offset: int
    data: bytes
    update: str = ""
    file: str = UPLOAD  # all the weights, a patch, or an adapter; a copy has its own names


class StageWeights(Message, frozen=True):
    """Check and load new weights beside the old ones, which go on serving. `Done`."""

    id: str
    folder: str | None = None  # on the engine's host, free to change after the reply; None takes the upload
    update: str = ""
    onto: str = ""  # the content of the weights that a patch is meant for
    content: str = ""  # what the result must be, when the engine is catching up


class UpdateWeights(Message, frozen=True):
    """Serve the staged weights. `Described`, with the new fingerprint. A paused engine stays paused."""

    id: str
    version: int
    finish_running: bool = True  # otherwise running requests go on under the new weights, and say `Started` again
    update: str = ""
    stamp: int = 0  # 0 takes the time
    path: str = ""  # for the revision


class DiscardWeights(Message, frozen=True):
    """Forget an update's uploaded and staged weights, because another engine refused them. `Done`."""

    id: str
    update: str = ""


class LoadAdapter(Message, frozen=True):
    """Serve an adapter as `name`, in place of one of that name. `Described`."""

    id: str
    name: str
    path: str  # a PEFT folder or a hub name; it is only noted if the update has an upload
    update: str = ""
    stamp: int = 0
    version: int | None = None
    content: str = ""  # as in `StageWeights`


class UnloadAdapter(Message, frozen=True):
    """`Described`."""

    id: str
    name: str
    stamp: int = 0


class ReadCopy(Message, frozen=True):
    """Read the engine's own copy of its weights or of an adapter, for an engine that is behind. `Piece`."""

    id: str
    item: str  # an adapter's name, or `WEIGHTS`
    content: str
    file: str = ""  # none gives only the sizes
    offset: int = 0


class ListTensors(Message, frozen=True):
    """`TensorList`."""

    id: str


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
    lease: KvLease


class Described(Message, frozen=True):
    id: str
    info: EngineInfo


class Measured(Message, frozen=True):
    id: str
    status: EngineStatus


class Piece(Message, frozen=True):
    id: str
    sizes: dict[str, int]  # of all the copy's files
    data: bytes


class TensorLayout(Struct, frozen=True):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


class TensorList(Message, frozen=True):
    id: str
    tensors: dict[str, TensorLayout]  # empty for weights that are stored quantized


# What one router may ask of another server's engines, under the cluster key.
Relayed = (
    PrepRecv
    | RemoteSend
    | Release
    | Drain
    | Pause
    | Resume
    | Remind
    | UploadWeights
    | StageWeights
    | UpdateWeights
    | DiscardWeights
    | LoadAdapter
    | UnloadAdapter
    | ReadCopy
    | ListTensors
)
Question = Relayed | GetInfo | GetStatus  # each has one reply
Command = Question | Generate | Cancel | Share | Unshare
Reply = Started | Tokens | Failed | Done | Reserved | Described | Measured | Piece | TensorList
