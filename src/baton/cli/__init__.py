"""The `baton` command. Each subcommand is a file, imported only when it is the one asked for."""

import os
import sys

# Idle pools of these libraries would spin on the cores that the kernels need. Children inherit the settings.
_NO_THREAD_POOLS = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def main() -> None:
    try:
        _run(sys.argv[1:])
    except KeyboardInterrupt:  # before a command has begun to catch signals itself
        print("baton: interrupted", file=sys.stderr)
        sys.exit(130)


def _run(arguments: list[str]) -> None:
    if arguments[:1] != ["run"]:  # a user's own model may want its pools
        for name, value in _NO_THREAD_POOLS.items():
            os.environ.setdefault(name, value)

    from baton.cli.commands import build
    from baton.request.errors import BatonError
    from baton.workers.logs import configure_logging

    try:
        configure_logging("baton")
        build(arguments)(arguments, prog_name="baton")
    except BatonError as error:
        sys.exit(f"baton: {' '.join(error.message.splitlines())}")
