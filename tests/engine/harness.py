"""Real engines whose turns a test takes itself, so that it decides exactly what happens between two steps."""

import itertools
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

from msgspec.structs import replace

from baton.engine.config import EngineConfig
from baton.engine.control import Control
from baton.engine.engine import EngineCore
from baton.request.commands import Generate, GetStatus
from baton.request.errors import BatonError
from baton.request.events import Failed, Logprob, Started, Tokens
from baton.request.generation import Request, Sampling
from tests.engine.late import LateBackend
from tests.support.models import TOKENS, tiny_llama

PEER = b"front end"
_ids = itertools.count()


def new_id() -> str:
    return f"id-{next(_ids)}"


def prompt_of(length: int, seed: int = 0) -> list[int]:
    """A shorter one is a prefix of a longer one with the same seed."""
    rng = random.Random(seed)
    return [rng.randrange(3, TOKENS) for _ in range(length)]


def request_of(prompt: list[int], max_tokens: int = 20, **fields) -> Request:
    fields = {"sampling": Sampling(seed=5), "ignore_eos": True, "logprobs": 3} | fields
    return Request(id=new_id(), prompt=prompt, max_tokens=max_tokens, **fields)


@dataclass
class Answer:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] | None = None
    finish: str | None = None
    error: BatonError | None = None
    starts: list[Started] = field(default_factory=list, compare=False)

    @property
    def ended(self) -> bool:
        return bool(self.finish or self.error)

    def add(self, event: Started | Tokens | Failed) -> None:
        assert not self.ended, f"{event} follows a terminal event"
        if isinstance(event, Failed):
            self.error = event.problem.to_error()
        elif isinstance(event, Started):
            self.starts.append(event)
            self.prompt_logprobs = event.prompt_logprobs
        else:
            assert self.starts or event.finish == "cancelled"
            self.token_ids += event.token_ids
            self.logprobs += event.logprobs or []
            self.finish = event.finish


class Driven:
    def __init__(self, folder: Path, fleet: list["Driven"], late: bool = False, **settings) -> None:
        defaults = {"model": tiny_llama(), "name": f"engine-{len(fleet)}", "threads": 1, "kv_tokens": 2048}
        config = EngineConfig(**defaults | {"speculate": "off"} | settings)
        with patch("baton.backends.cpu.CpuBackend", LateBackend) if late else nullcontext():
            self.engine = EngineCore(config, folder, wake=lambda: None)
        self.control = Control(self.engine)
        self.folder = folder
        self.answers: dict[str, Answer] = {}
        self.replies = defaultdict(list)
        self.fleet = fleet  # all of these take turns while one is waited for
        fleet.append(self)

    def turn(self) -> bool:
        self.control.poll(thorough=True)
        worked = self.control.step()
        self._gather()
        return worked

    def until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            if not sum(each.turn() for each in self.fleet):
                time.sleep(0.001)

    def tell(self, command, peer: bytes = PEER) -> None:
        self.control.obey(peer, command)
        self._gather()

    def begin(self, kind, *fields) -> str:
        self.tell(kind(id := new_id(), *fields))
        return id

    def reply(self, id: str):
        self.until(lambda: self.replies[id])
        (reply,) = self.replies[id]
        if isinstance(reply, Failed):
            raise reply.problem.to_error()
        return reply

    def ask(self, kind, *fields):
        return self.reply(self.begin(kind, *fields))

    def submit(self, *requests: Request, lease=None, peer: bytes = PEER) -> list[Answer]:
        """Under fresh ids, which `id_of` tells."""
        fresh = [replace(request, id=new_id()) for request in requests]
        self.answers |= {request.id: Answer() for request in fresh}
        for request in fresh:
            self.tell(Generate(request, lease), peer)
        return [self.answers[request.id] for request in fresh]

    def id_of(self, answer: Answer) -> str:
        return next(id for id, each in self.answers.items() if each is answer)

    def finish(self, answers: list[Answer]) -> list[Answer]:
        self.until(lambda: all(answer.ended for answer in answers))
        return answers

    def run(self, request: Request, lease=None) -> Answer:
        (answer,) = self.finish(self.submit(request, lease=lease))
        if answer.error:
            raise answer.error
        return answer

    @property
    def status(self):
        return self.ask(GetStatus).status

    @contextmanager
    def sender_held_in(self, method: str):
        """Takes turns until the sending thread is about to copy with that method of the cache, and keeps it there."""
        cache, reached, let_go = self.engine._runner.cache, threading.Event(), threading.Event()
        plain = getattr(cache, method)

        def held(where, begin, end):
            if end > begin:
                reached.set()
                assert let_go.wait(60)
            return plain(where, begin, end)

        with patch.object(cache, method, held):
            self.until(reached.is_set)
            yield cache
            let_go.set()

    def stop(self) -> None:
        self.fleet.remove(self)
        self.engine.close()

    def _gather(self) -> None:
        for replies in self.engine.jobs.replies.values():
            for reply in replies:
                if reply.id in self.answers:
                    self.answers[reply.id].add(reply)
                else:
                    self.replies[reply.id].append(reply)
        self.engine.jobs.replies.clear()
