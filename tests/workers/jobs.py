"""Workers' functions for the tests."""

import os
import time
from pathlib import Path

from baton.request.errors import SetupError


def idle(config, context):
    context.ready({"pid": os.getpid(), "config": config, "restarts": context.restarts, "sharers": context.sharers})
    while not context.stopping:
        context.beat()
        time.sleep(0.01)
    if config:
        Path(config).touch()


def refuse(config, context):
    raise SetupError("no such model")


def crash_after_first_life(config, context):
    if not context.restarts:
        context.ready()
    os._exit(3)


def hang(config, context):
    context.ready(os.getpid())
    time.sleep(600)
