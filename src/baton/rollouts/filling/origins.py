"""Where a partition's samples came from, so that a run does not add others to them unnoticed."""

from collections.abc import Collection

import msgspec

from baton.request.errors import Conflict

_OVERRIDE = "use another partition, or allow it with --allow-mixed (in Python, allow_mixed=True)"


class Origin(msgspec.Struct, frozen=True):
    """Stored as JSON with each put's token, so fields may be added but not changed."""

    model: str
    weight_version: int
    fingerprint: str
    settings: dict[str, str]


class OriginGuard:
    """Newer weights are welcome, since a trainer updates them while samples are made."""

    def __init__(self, partition: str, now: Origin, allow_mixed: bool) -> None:
        self.allow_mixed = allow_mixed
        self.newest = 0  # weight version in the partition
        self._partition, self._now = partition, now

    def check_start(self, earlier: Collection[Origin], resumed: Collection[Origin]) -> None:
        """`earlier` is of all the partition's puts, and `resumed` of those that this run skips."""
        now = self._now
        self.saw(max((origin.weight_version for origin in earlier if origin.model == now.model), default=0))
        self.check_version(now.weight_version, self.newest)
        for origin in resumed:
            before, after = {"model": origin.model, **origin.settings}, {"model": now.model, **now.settings}
            if changed := sorted(key for key in before | after if before.get(key) != after.get(key)):
                changes = (f"{key} was {before.get(key, 'unset')} and is {after.get(key, 'unset')}" for key in changed)
                self._refuse(f"was begun with other settings: {', '.join(changes)}")
        fingerprints = {origin.fingerprint for origin in resumed if origin.weight_version == now.weight_version}
        if fingerprints and now.fingerprint not in fingerprints:
            other = f"the fingerprint was {min(fingerprints)} and is {now.fingerprint}"
            self._refuse(f"was begun with other weights or kernels as version {now.weight_version}: {other}")

    def check_version(self, version: int, newest: int) -> None:
        """`newest` as it was before the sample began: a slow one may end after a newer one."""
        if version < newest:
            served = f"the engines now serve the older version {version}; send them the weights again"
            self._refuse(f"has samples of weight version {newest}, and {served}", ",")

    def saw(self, version: int) -> None:
        self.newest = max(self.newest, version)

    def _refuse(self, reason: str, joint: str = ";") -> None:
        if not self.allow_mixed:
            raise Conflict(f"partition {self._partition!r} {reason}{joint} {_OVERRIDE}")
