"""Progress on standard error: a bar in a terminal, and elsewhere a line now and then."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_LINE_SECONDS = 10


@contextlib.contextmanager
def showing_progress(things: str, total: int, done: int = 0) -> Iterator[Callable[[], None]]:
    """Call what it gives as each thing is finished, from any one thread."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, said_at = Console(stderr=True), time.monotonic()
    has_bar = console.is_terminal or console.is_jupyter
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, disable=not has_bar) as bar:
        task = bar.add_task(things, total=total, completed=done)

        def advance() -> None:
            nonlocal done, said_at
            done += 1
            if has_bar:
                bar.advance(task)
            elif done == total or time.monotonic() > said_at + _LINE_SECONDS:
                said_at = time.monotonic()
                print(f"{done} of {total} {things}", file=sys.stderr, flush=True)

        yield advance
