"""A short-lived worker that finds or downloads a model, and says about how many bytes its weights will take."""

import math
import threading

from baton.checkpoints import open_checkpoint
from baton.engine.config import EngineConfig
from baton.workers import Context

_BITS = {"none": math.inf, "int8": 8.5, "int4": 5}  # for a weight, with its share of the scales


def run(config: EngineConfig, context: Context) -> None:
    sizes = (
        min(sum(array.nbytes for array in stored.raw()), math.prod(stored.shape) * _BITS[config.quantize] / 8)
        for stored in open_checkpoint(config.model).tensors.values()
    )
    context.ready(int(sum(sizes)))
    done = threading.Event()
    context.on_stop(done.set)
    done.wait()
