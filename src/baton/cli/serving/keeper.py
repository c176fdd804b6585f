"""The command's own process as its API workers see it: it keeps the keys, their limits and the models."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from baton.api.allowances import Allowances
from baton.api.keys import ApiKey
from baton.cli.config_keys import KeySource
from baton.cli.serving.lineup import ServedModel
from baton.cli.serving.messages import Admit, Admitted, HoldModel, Join, LetGo, ModelHeld, Settle, Standing, ToKeeper
from baton.cli.serving.residency import Residency
from baton.request.errors import BatonError, SetupError
from baton.wire import Listener, Lost, Peer
from baton.workers import Supervisor, Worker

_Caller = tuple[Peer, int]


class Keeper:
    """A supervisor's companion. Whatever an API worker holds is given back when that worker is lost."""

    def __init__(
        self,
        listener: Listener[ToKeeper],
        supervisor: Supervisor,
        models: Sequence[ServedModel],
        workers: Mapping[str, Sequence[Worker]],
        max_weight_bytes: int | None,
        keys: KeySource,
    ) -> None:
        self._listener, self._keys = listener, keys
        self._residency = Residency[_Caller](supervisor, models, workers, max_weight_bytes, self._answer_hold)
        self._allowances = Allowances()
        self._admitted: defaultdict[Peer, dict[int, ApiKey]] = defaultdict(dict)
        self._holding: defaultdict[Peer, set[int]] = defaultdict(set)
        self._answers: list[tuple[Peer, object]] = []
        self._reload_due = False
        self.standing = Standing((), False, {}, False)

    @property
    def descriptors(self) -> Sequence[int]:
        return self._listener.descriptors

    def due(self) -> float:
        return self._listener.due()

    def reload_soon(self, *_: object) -> None:
        """Safe in a signal handler."""
        self._reload_due = True
        self._listener.wake()

    def act(self) -> None:
        if self._reload_due:
            self._reload_due = False
            self._keys.read_again()
        for peer, message in self._listener.receive(0):
            self._obey(peer, message)
        self._residency.advance()
        self._tell_standing()  # first, so that a worker knows a model's engines when it hears that it is held
        answers, self._answers = self._answers, []
        for peer, answer in answers:
            self._listener.send(peer, [answer])

    def _obey(self, peer: Peer, message: ToKeeper | Lost) -> None:
        match message:
            case Join():
                self._listener.send(peer, [self.standing])
            case Admit(call, key):
                self._admitted[peer][call] = key
                self._answers.append((peer, Admitted(call, self._allowances.admit((peer, call), key))))
            case Settle(call, key, tokens):
                self._admitted[peer].pop(call, None)
                self._allowances.settle((peer, call), key, tokens)
            case HoldModel(call, model):
                self._holding[peer].add(call)
                self._residency.hold((peer, call), model)
            case LetGo(call):
                self._holding[peer].discard(call)
                self._residency.let_go((peer, call))
            case Lost():
                for call, key in self._admitted.pop(peer, {}).items():
                    self._allowances.settle((peer, call), key, 0)
                for call in self._holding.pop(peer, ()):
                    self._residency.let_go((peer, call))

    def _answer_hold(self, caller: _Caller, error: BatonError | None) -> None:
        peer, call = caller
        self._answers.append((peer, ModelHeld(call, error.to_problem() if error else None)))

    def _tell_standing(self) -> None:
        keys, before = self._keys.keys, self.standing
        models, started = self._residency.standing(), self._residency.started
        if started and not before.started and all(model.failure for model in models.values()):
            raise SetupError("; ".join(f"{name}: {model.failure}" for name, model in models.items()))
        self.standing = Standing(keys, before.keys_required or bool(keys), models, started)
        if self.standing != before:
            for peer in self._listener.peers:
                self._listener.send(peer, [self.standing])
