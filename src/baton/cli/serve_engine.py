"""An engine process of `baton serve`. Only here is it known which machine it shares, and with how many."""

from dataclasses import replace

from baton.backends.host import usable_threads
from baton.engine.config import EngineConfig
from baton.engine.process import run_engine
from baton.workers import Context


def run(config: EngineConfig, context: Context) -> None:
    if config.threads is None and context.sharers > 1:
        config = replace(config, threads=max(1, usable_threads() // context.sharers))
    if not context.address.startswith("ipc://"):  # on Ray, where each has a GPU of its own
        config = replace(config, memory_shares=context.sharers if config.device == "cpu" else 1)
    run_engine(config, context, own_process=True)
