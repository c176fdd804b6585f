"""What `baton route` takes from --config. It can be the file of the servers behind it."""

import asyncio
import signal

from baton.api.keyring import Keyring
from baton.cli.config_file import ConfigFile
from baton.cli.config_keys import KeySource
from baton.cli.options import HttpFlags
from baton.cli.serving.lineup import EngineFlags, ModelFlags, line_up, served_names


class RouteConfig:
    """Clients meet the router, so it needs the keys, and each model's aliases and sampling defaults."""

    def __init__(self, http: HttpFlags, config: ConfigFile) -> None:
        sources, name = config.flags.get("model", ()), config.flags.get("served_name")
        flags = ModelFlags(lora=config.flags.get("lora"))
        models = line_up(sources, name, EngineFlags(), flags, config) if sources or config.models else []
        self._source = KeySource(http.api_keys or (), config, served_names(models) or None, more_may_come=True)
        self._has_file = config.path is not None
        self.keyring = Keyring(self._source.keys)
        self.http = http.settings(self._source.keys)
        self.entries = [model.entry for model in models]
        self.model_defaults = {model.name: model.flags.sampling_defaults for model in models}

    def follow_sighup(self) -> None:
        def read_again() -> None:
            self._source.read_again()
            self.keyring.replace(self._source.keys)

        if self._has_file:
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, read_again)
