"""A short-lived worker that finds or downloads a model, and says about how many bytes its weights will take."""

import threading

from baton.checkpoints import open_checkpoint
from baton.checkpoints.footprint import weight_bytes
from baton.engine.config import EngineConfig
from baton.workers import Context


def run(config: EngineConfig, context: Context) -> None:
    context.ready(weight_bytes(open_checkpoint(config.model), config.quantize))
    done = threading.Event()
    context.on_stop(done.set)
    done.wait()
