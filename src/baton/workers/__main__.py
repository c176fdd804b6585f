"""The start of every local worker: `python -m baton.workers NAME INPUT_PIPE OUTPUT_PIPE`."""

from baton.workers.child import main

main()
