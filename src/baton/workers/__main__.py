"""The start of every local worker: `python -m baton.workers NAME INPUT_PIPE OUTPUT_PIPE`."""

import signal

signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent acts on it

from baton.workers.child import main  # noqa: E402

main()
