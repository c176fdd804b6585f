"""What each command does to an engine, and when the engine may step."""

from typing import assert_never

from baton.engine.engine import EngineCore
from baton.engine.generation import GenerateJob
from baton.engine.jobs import Job
from baton.engine.validation import check_tokens
from baton.request.commands import (
    Cancel,
    Command,
    Described,
    DiscardWeights,
    Done,
    Drain,
    EngineState,
    Generate,
    GetInfo,
    GetStatus,
    Measured,
    Pause,
    PrepRecv,
    Release,
    RemoteSend,
    Reply,
    Reserved,
    Resume,
    StageWeights,
    UpdateWeights,
    UploadWeights,
)
from baton.request.errors import BatonError, Conflict, Draining
from baton.request.events import Failed, Tokens
from baton.wire import Peer

_Slow = Pause | StageWeights | UpdateWeights  # these are answered in a later turn


class Control:
    def __init__(self, engine: EngineCore) -> None:
        self._engine, self._jobs = engine, engine.jobs
        self._state: EngineState = "serving"
        self._frozen = False  # paused, with running requests standing still
        self._updating = False  # waiting for running requests to finish under the old weights
        self._unanswered: list[tuple[Peer, _Slow]] = []

    def obey(self, peer: Peer, command: Command) -> None:
        try:
            if reply := self._begin(peer, command):
                self._jobs.replies[peer].append(reply)
        except BatonError as error:
            refused = command.request if isinstance(command, Generate) else command
            self._jobs.replies[peer].append(Failed(refused.id, error.to_problem()))

    def forget(self, peer: Peer) -> None:
        """A front end is gone. Its leases stay, because another one may claim them."""
        for job in self._jobs:
            if job.peer == peer:
                self._cancel(job)

    def poll(self, thorough: bool) -> None:
        """Take in what happened off the step loop. Unless `thorough`, look only where something is expected."""
        engine = self._engine
        engine.poll()
        if thorough or engine.receiver.reservations:
            engine.receiver.poll(expire=thorough)
        if thorough or engine.sender.active:
            engine.sender.poll()
        for peer, command in self._unanswered[:]:
            try:
                reply = self._complete(command)
            except BatonError as error:
                reply = Failed(command.id, error.to_problem())
            if reply:
                self._unanswered.remove((peer, command))
                self._jobs.replies[peer].append(reply)

    def step(self) -> bool:
        return not self._frozen and self._engine.step(start_new=self._state != "paused" and not self._updating)

    def drain(self) -> None:
        self._state, self._frozen = "draining", False
        for job in self._jobs:
            if isinstance(job, GenerateJob):
                self._jobs.fail(job, self._draining())

    def _begin(self, peer: Peer, command: Command) -> Reply | None:
        """The reply, if it is due now."""
        engine = self._engine
        match command:
            case Generate():
                if command.lease is not None:
                    engine.receiver.release(command.lease, claimed=True)
                if self._state == "draining":
                    raise self._draining()
                engine.intake.admit(peer, command)
                return None
            case Cancel():
                if job := self._jobs.find(peer, command.id):
                    self._cancel(job)
                return None
            case GetStatus():
                return Measured(command.id, engine.status(self._state))
            case GetInfo():
                return Described(command.id, engine.info)
            case PrepRecv():
                if self._state == "draining":
                    raise self._draining()
                check_tokens(command.tokens, engine.info)
                return Reserved(command.id, engine.receiver.reserve(command))
            case RemoteSend():
                check_tokens(command.tokens, engine.info)
                engine.sender.start(peer, command)
                return None
            case Pause() | StageWeights() | UpdateWeights():
                self._begin_slow(command)
                self._unanswered.append((peer, command))
                return None
            case Release():
                engine.receiver.release(command.name)
            case Drain():
                self.drain()
            case Resume():
                self._state, self._frozen = "serving", False
            case UploadWeights():
                engine.store.upload(command.offset, command.data)
            case DiscardWeights():
                self._refuse_while_updating()
                engine.store.discard()
            case _:
                assert_never(command)
        return Done(command.id)

    def _begin_slow(self, command: _Slow) -> None:
        if isinstance(command, Pause):
            if self._state != "draining":
                self._state, self._frozen = "paused", not command.finish_running
            return
        self._refuse_while_updating()
        if isinstance(command, StageWeights):
            self._engine.store.begin_staging(command.folder, self._engine.weights)
        elif self._engine.store.has_staged:
            self._updating = True
        else:
            raise Conflict("no weights are staged")

    def _complete(self, command: _Slow) -> Reply | None:
        engine = self._engine
        still = self._frozen or not engine.scheduler.under_way()
        if isinstance(command, StageWeights):
            return Done(command.id) if engine.store.finish_staging() else None
        if isinstance(command, Pause):
            if self._state == "serving":
                raise Conflict("the engine was resumed before its running requests had finished")
            return Done(command.id) if still else None
        if command.finish_running and not still:
            return None
        self._updating = False
        engine.switch_weights(command.version)
        return Described(command.id, engine.info)

    def _cancel(self, job: Job) -> None:
        if isinstance(job, GenerateJob):
            self._jobs.end(job, Tokens(job.id, [], None, "cancelled"))
        else:
            self._jobs.fail(job, Conflict("the send was cancelled"))

    def _draining(self) -> Draining:
        return Draining(f"{self._engine.info.name} is draining")

    def _refuse_while_updating(self) -> None:
        if self._updating:
            raise Conflict("a weight update is waiting for running requests to finish")
