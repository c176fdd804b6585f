"""Tries each new grammar in a process of its own before an engine compiles it.

llguidance cannot be interrupted, and a long chain of rules or `$ref`s overflows its stack. Either would take
the engine down, and then every engine that the request moved on to. The child runs this file as a script.
"""

import contextlib
import json
import resource
import signal
import subprocess
import sys
import threading

MAX_SECONDS = 5.0  # of CPU time, so that a busy machine refuses no more than an idle one
MAX_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 2 << 20  # a quarter of what the engine's threads have


class Trial:
    """For one thread at a time. The child starts on first use, and exits when its input closes."""

    def __init__(self, seconds: float = MAX_SECONDS) -> None:
        self._seconds = seconds
        self._child: subprocess.Popen[bytes] | None = None

    def run(self, grammar: str) -> str | None:
        """Says which limit the grammar breaks, if any. Its ordinary faults are left to the real compilation."""
        if self._child is None or self._child.poll() is not None:
            self.close()
            command = [sys.executable, "-P", __file__, str(self._seconds)]
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
        child = self._child
        assert child.stdin and child.stdout
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(json.dumps(grammar).encode() + b"\n")
            child.stdin.flush()
        if child.stdout.readline():
            return None
        self.close()
        if child.returncode == -signal.SIGPROF:
            return f"it takes more than {self._seconds:g} s to compile"
        if child.returncode in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
            return f"it nests too deeply, or takes more than {MAX_MEMORY_BYTES >> 20} MiB to compile"
        raise ChildProcessError(f"the process that tries new guides ended with status {child.returncode}")

    def close(self) -> None:
        if self._child is not None:
            with contextlib.suppress(BrokenPipeError), self._child:
                self._child.kill()
            self._child = None


def _serve(seconds: float) -> None:
    from llguidance import LLMatcher

    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its default action ends the process
        LLMatcher.validate_grammar(json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for limit, size in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, MAX_MEMORY_BYTES)):
        with contextlib.suppress(ValueError, OSError):  # macOS has no limit on address space
            resource.setrlimit(limit, (size, size))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve, args=(float(sys.argv[1]),)).start()
