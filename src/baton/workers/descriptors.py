"""The limit on open files, which is also the limit on connections."""

import contextlib
import resource

from baton.request.errors import SetupError

_ENOUGH = 1 << 16
_FALLBACK = 10240  # macOS calls its hard limit unlimited, and refuses more than this


def raise_descriptor_limit(needed: int) -> None:
    """Shells start with a soft limit of 256 or 1,024, which a process may raise by itself. Children inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return
    for wanted in (_FALLBACK, _ENOUGH):
        wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with contextlib.suppress(OSError, ValueError):
            if wanted > soft:
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                soft = wanted
    if soft < needed:
        raise SetupError(
            f"a process may open only {soft} files here, and this command needs {needed};"
            " raise the hard limit with `ulimit -n`, systemd's LimitNOFILE or Docker's --ulimit nofile"
        )
