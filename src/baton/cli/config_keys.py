"""A server's API keys, from --api-key and from the config file's tables."""

import inspect
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from baton.api.keys import ApiKey, digest
from baton.cli.config_file import ConfigFile, nearest
from baton.request.errors import SetupError

log = logging.getLogger(__name__)

_NAME = re.compile(r"[\w.@+ -]{1,64}")


@dataclass(frozen=True)
class KeyTable:
    key: Annotated[str | None, typer.Option()] = None
    key_file: Annotated[str | None, typer.Option()] = None
    models: Annotated[list[str] | None, typer.Option()] = None
    max_requests: Annotated[int | None, typer.Option(min=1, max=10**15)] = None
    tokens_per_minute: Annotated[int | None, typer.Option(min=1, max=10**15)] = None
    cache_group: Annotated[str | None, typer.Option()] = None


class KeySource:
    """`served` maps each name that a request may use to the one that is served; None says that it is not known.

    Where `more_may_come`, as adapters do at run time, a key may name a model that is not there yet.
    """

    def __init__(
        self,
        secrets: Sequence[str],
        config: ConfigFile,
        served: Mapping[str, str] | None = None,
        more_may_come: bool = False,
    ) -> None:
        self._first_config, self._served, self._more_may_come = config, served, more_may_come
        self._secrets = secrets
        self.keys = self._read(secrets, config)

    def read_again(self) -> None:
        """A file with a mistake changes nothing."""
        first = self._first_config
        try:
            config = first.read_again()
            secrets = self._secrets if "api_keys" in first.given else config.flags.get("api_keys", ())
            self.keys = self._read(secrets, config)
        except SetupError as error:
            log.error("the keys stay as they were: %s", error.message)
            return
        if (config.flags | {"api_keys": ()}, config.models) != (first.flags | {"api_keys": ()}, first.models):
            log.warning("%s has changes besides its keys, and those wait for the next start", config.path)
        log.info("read %s again: %d keys", config.path, len(self.keys))

    def _read(self, secrets: Sequence[str], config: ConfigFile) -> tuple[ApiKey, ...]:
        digests = list(dict.fromkeys(digest(secret) for secret in secrets if secret))
        numbered = len(digests) > 1 or config.keys
        keys = [ApiKey(plain, f"key-{number}" if numbered else "") for number, plain in enumerate(digests, 1)]
        seen = {mark: key.name for key in keys for mark in (key.name, key.digest)}
        for name, table in config.keys.items():
            key = self._named(name, table, config)
            if other := seen.get(key.name) or seen.get(key.digest):
                raise config.error(f"keys.{name}", f"it has the same name or the same secret as {other}")
            seen[key.digest] = name
            keys.append(key)
        return tuple(keys)

    def _named(self, name: str, raw: object, config: ConfigFile) -> ApiKey:
        where = f"keys.{name}"
        raw = {"key": raw} if isinstance(raw, str) else raw
        table = KeyTable(**config.read_table(raw, inspect.signature(KeyTable).parameters.values(), where))
        group = name if table.cache_group is None else table.cache_group
        if not (_NAME.fullmatch(name) and _NAME.fullmatch(group or name)):
            raise config.error(where, "a key or cache-group is named with up to 64 letters, digits, spaces and _.@+-")
        models = None if table.models is None else frozenset(self._model(m, where, config) for m in table.models)
        secret = _secret(table, where, config)
        return ApiKey(digest(secret), name, group, models, table.max_requests, table.tokens_per_minute)

    def _model(self, name: str, where: str, config: ConfigFile) -> str:
        if self._served is None or name in self._served:
            return (self._served or {}).get(name, name)
        error = config.error(f"{where}.models", f"no model is named `{name}`; {nearest(name, self._served)}")
        if not self._more_may_come:
            raise error
        log.warning("%s", error.message)
        return name


def _secret(table: KeyTable, where: str, config: ConfigFile) -> str:
    if (table.key is None) == (table.key_file is None):
        raise config.error(where, "it needs either `key` or `key-file`")
    try:
        secret = Path(config.beside(table.key_file)).read_text("utf-8-sig") if table.key_file else table.key or ""
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise config.error(f"{where}.key-file", f"cannot read {table.key_file}: {reason}") from None
    if not secret.strip():
        raise config.error(where, "the key is empty")
    if unseen := [character for character in secret.strip() if not character.isprintable()]:
        raise config.error(where, f"the key has the invisible character U+{ord(unseen[0]):04X} in it")
    return secret
