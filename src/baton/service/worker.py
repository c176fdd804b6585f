"""A worker of `baton run`: load the user's class, and serve it."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from functools import partial

from baton.request.errors import SetupError
from baton.service.config import WorkerConfig
from baton.service.loop import Loop, run_step
from baton.service.mailbox import Mailbox
from baton.service.messages import ToWorker
from baton.service.service import Predictor, Service
from baton.user_code import load_named
from baton.wire import create_transport
from baton.workers import Context


def run(config: WorkerConfig, context: Context) -> None:
    model = _load(config.target)()
    model.setup(config.device)
    if isinstance(model, Service):
        _check_batching(model)
    # Streams are bounded one by one, and a whole reply by its request, so the connection needs no bound of its own.
    transport = create_transport(config.transport, max_backlog=sys.maxsize)
    with (
        transport.listen(context.address, ToWorker) as listener,
        contextlib.closing(Mailbox(listener, context)) as mailbox,
    ):
        step: Callable[[], None]
        if isinstance(model, Loop):
            model._mailbox, step = mailbox, partial(run_step, model, mailbox)
        else:
            step = Predictor(model, mailbox).step
        context.ready(type(transport).__name__)
        while not mailbox.finished:
            step()


def _load(target: str) -> type[Service | Loop]:
    cls = load_named(target, as_program=True)
    if not (isinstance(cls, type) and issubclass(cls, Service | Loop)):
        raise SetupError(f"{target} is not a subclass of baton.Service or baton.Loop")
    base, required = (Loop, "step") if issubclass(cls, Loop) else (Service, "predict")
    if getattr(cls, required) is getattr(base, required):
        raise SetupError(f"{target} has no {required} method")
    for method in ("setup", required, "decode_request", "encode_response"):
        function = getattr(cls, method, None)
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise SetupError(f"{cls.__name__}.{method} must be a plain def, not an async one")
    return cls


def _check_batching(service: Service) -> None:
    if not isinstance(service.max_batch_size, int) or service.max_batch_size < 1:
        raise SetupError(f"max_batch_size must be a whole number from 1 up, not {service.max_batch_size!r}")
    if not isinstance(service.batch_timeout, int | float) or not service.batch_timeout >= 0:
        raise SetupError(f"batch_timeout must be a number of seconds from 0 up, not {service.batch_timeout!r}")
