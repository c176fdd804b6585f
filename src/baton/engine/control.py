"""What each command does to an engine, and when the engine may step."""

from typing import assert_never

from msgspec.structs import replace

from baton.engine.engine import EngineCore
from baton.engine.generation import GenerateJob
from baton.engine.jobs import Job
from baton.engine.store.adapters import AdapterStore
from baton.engine.store.work import Turns
from baton.engine.validation import check_tokens
from baton.request import commands
from baton.request.commands import Command, Described, Done, Generate, GetStatus, Measured, Reply, Share, hold_of
from baton.request.errors import BatonError, Conflict, Draining
from baton.request.events import Failed, Tokens
from baton.request.revisions import WEIGHTS, Hold, Revision
from baton.request.shares import with_shares
from baton.wire import Peer


class Control:
    def __init__(self, engine: EngineCore) -> None:
        self._engine, self._jobs, self._store = engine, engine.jobs, engine.store
        self._adapters = AdapterStore(engine.store.shelf, engine, engine.store.wake)
        self._restoring: Turns[None] | None = self._adapters.restore()
        self._hold = Hold()
        self._switch: commands.UpdateWeights | None = None  # waits for running requests to finish under the old weights
        self._shares: dict[tuple[Peer, str], Share] = {}
        self._unanswered: list[tuple[Peer, str, Turns[Reply]]] = []
        self._restore()

    def obey(self, peer: Peer, command: Command) -> None:
        """`GetStatus` changes nothing, so it may come in the middle of a step."""
        try:
            if reply := self._begin(peer, command):
                self._jobs.replies[peer].append(reply)
        except BatonError as error:
            refused = command.request if isinstance(command, Generate) else command
            self._jobs.replies[peer].append(Failed(refused.id, error.to_problem()))

    def forget(self, peer: Peer) -> None:
        """A front end is gone. Its leases stay, because another one may claim them, and its updates go on."""
        self._shares = {key: share for key, share in self._shares.items() if key[0] != peer}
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
        if thorough:
            self._store.shelf.mend()
        if self._restoring:
            self._restore()
        if self._unanswered:
            self._unanswered = [each for each in self._unanswered if not self._advance(*each)]

    def step(self) -> bool:
        return not self._frozen and self._engine.step(start_new=self._hold.state != "paused" and not self._switch)

    def drain(self) -> None:
        """Without a stamp, so that no router takes the engine's own end for an operator's wish."""
        self._set_hold(Hold("draining"))

    @property
    def _frozen(self) -> bool:
        """Paused, with running requests standing still."""
        return self._hold.state == "paused" and not self._hold.finish_running

    @property
    def _still(self) -> bool:
        return self._frozen or not self._engine.scheduler.under_way()

    def _begin(self, peer: Peer, command: Command) -> Reply | None:
        """The reply, if it is due now."""
        engine, store = self._engine, self._store
        match command:
            case Generate():
                self._admit(peer, command)
                return None
            case commands.Cancel():
                if job := self._jobs.find(peer, command.id):
                    self._cancel(job)
                return None
            case Share():
                self._shares[peer, command.id] = command
                return None
            case commands.Unshare():
                self._shares.pop((peer, command.id), None)
                return None
            case GetStatus():
                self._later(peer, command.id, self._measure(command))
                return None
            case commands.GetInfo():
                return self._describe(command.id)
            case commands.PrepRecv():
                self._refuse_while_draining()
                check_tokens(command.tokens, engine.info)
                return commands.Reserved(command.id, engine.receiver.reserve(command))
            case commands.RemoteSend():
                check_tokens(command.tokens, engine.info)
                engine.sender.start(peer, command)
                return None
            case commands.Pause():
                self._later(peer, command.id, self._pause(command))
                return None
            case commands.StageWeights():
                self._later(peer, command.id, self._stage(command))
                return None
            case commands.UpdateWeights():
                self._later(peer, command.id, self._update(command))
                return None
            case commands.LoadAdapter() | commands.UnloadAdapter():
                self._later(peer, command.id, self._change_adapter(command))
                return None
            case commands.ReadCopy():
                sizes, data = store.shelf.read(command.item, command.content, command.file, command.offset)
                return commands.Piece(command.id, sizes, data)
            case commands.ListTensors():
                return commands.TensorList(command.id, store.layouts())
            case commands.Release():
                engine.receiver.release(command.name)
            case commands.Drain() | commands.Resume():
                self._set_hold(hold_of(command, self._hold))
            case commands.Remind():
                if command.hold and command.hold.stamp > self._hold.stamp:
                    self._set_hold(command.hold)
                if command.newest and command.newest.newer_than(store.newest):
                    store.newest = command.newest
            case commands.UploadWeights():
                store.shelf.upload(command.update, command.file, command.offset, command.data)
            case commands.DiscardWeights():
                store.discard(command.update)
            case _:
                assert_never(command)
        return Done(command.id)

    def _admit(self, peer: Peer, command: Generate) -> None:
        if command.lease is not None:
            self._engine.receiver.release(command.lease, claimed=True)
        self._refuse_while_draining()
        if command.shares:
            if any((peer, id) not in self._shares for id in command.shares):
                raise BatonError("the request names a share that was not sent")
            request = with_shares(command.request, (self._shares[peer, id] for id in command.shares))
            command = Generate(request, command.lease)
        self._engine.intake.admit(peer, command)

    def _later(self, peer: Peer, id: str, work: Turns[Reply]) -> None:
        if not self._advance(peer, id, work):
            self._unanswered.append((peer, id, work))

    def _advance(self, peer: Peer, id: str, work: Turns[Reply]) -> bool:
        """True once it is answered."""
        try:
            next(work)
        except StopIteration as end:
            self._jobs.replies[peer].append(end.value)
        except BatonError as error:
            self._jobs.replies[peer].append(Failed(id, error.to_problem()))
        else:
            return False
        return True

    def _restore(self) -> None:
        if self._restoring and next(self._restoring, True):
            self._restoring = None

    def _measure(self, command: GetStatus) -> Turns[Reply]:
        while self._restoring:  # a router sends nothing before the first answer
            yield
        revisions, newest = self._revisions(), self._store.newest
        status = replace(self._engine.status(self._hold.state), revisions=revisions, hold=self._hold)
        behind = newest and not revisions[WEIGHTS].satisfies(newest)
        return Measured(command.id, replace(status, newest=newest) if behind else status)

    def _pause(self, command: commands.Pause) -> Turns[Reply]:
        self._set_hold(hold_of(command, self._hold))
        while self._hold.state != "serving":
            if self._still:
                return Done(command.id)
            yield
        raise Conflict("the engine was resumed before its running requests had finished")

    def _stage(self, command: commands.StageWeights) -> Turns[Reply]:
        yield from self._store.stage(command, self._engine.weights)
        return Done(command.id)

    def _update(self, command: commands.UpdateWeights) -> Turns[Reply]:
        """If a second update overtakes it, both are answered at that one's switch."""
        self._store.decide(command)
        self._switch = command
        while self._switch:
            if self._still or not self._switch.finish_running:
                self._engine.switch_weights(self._switch.version)
                self._switch = None
            else:
                yield
        return self._describe(command.id)

    def _change_adapter(self, command: commands.LoadAdapter | commands.UnloadAdapter) -> Turns[Reply]:
        adapters = self._adapters
        yield from adapters.load(command) if isinstance(command, commands.LoadAdapter) else adapters.unload(command)
        return self._describe(command.id)

    def _describe(self, id: str) -> Described:
        return Described(id, replace(self._engine.info, revisions=self._revisions()))

    def _revisions(self) -> dict[str, Revision]:
        return self._store.shelf.revisions | {WEIGHTS: self._store.revision}

    def _set_hold(self, hold: Hold) -> None:
        self._engine.finish_step()
        self._hold = hold
        for job in self._jobs if hold.state == "draining" else ():
            if isinstance(job, GenerateJob):
                self._jobs.fail(job, self._draining())

    def _cancel(self, job: Job) -> None:
        if isinstance(job, GenerateJob):
            self._jobs.end(job, Tokens(job.id, [], None, "cancelled"))
        else:
            self._jobs.fail(job, Conflict("the send was cancelled"))

    def _draining(self) -> Draining:
        return Draining(f"{self._engine.info.name} is draining")

    def _refuse_while_draining(self) -> None:
        if self._hold.state == "draining":
            raise self._draining()
