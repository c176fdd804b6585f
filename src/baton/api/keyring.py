"""The keys that a server accepts now, and the way to their limits."""

from collections.abc import Sequence

from baton.api.allowances import Allowances, OverLimit
from baton.api.keys import ApiKey


class Keyring:
    """This one counts in its own process."""

    def __init__(self, keys: Sequence[ApiKey] = ()) -> None:
        self.keys = keys
        self.required = bool(keys)
        self._allowances = Allowances()

    def replace(self, keys: Sequence[ApiKey]) -> None:
        """Taking the last key away shuts everyone out: it never opens the server."""
        self.keys = keys
        self.required |= bool(keys)

    async def admit(self, call_number: int, key: ApiKey) -> OverLimit | None:
        return self._allowances.admit(call_number, key)

    def settle(self, call_number: int, key: ApiKey, tokens: int) -> None:
        """Follows every `admit`, also one that was refused or cancelled."""
        self._allowances.settle(call_number, key, tokens)
