"""Translates and tries each new guide in a process of its own before an engine compiles it.

llguidance cannot be interrupted, and a long chain of rules overflows its stack. Either would take the engine down,
and then every engine that the request moved on to. A child forks for each guide, so a breach costs no new start.
"""

import contextlib
import os
import re
import resource
import signal
import subprocess
import sys
import threading

import msgspec

from baton.guides.grammar import TranslatedGuide, describe, translate
from baton.guides.matcher import Matcher
from baton.guides.vocabulary import Vocabulary
from baton.request.errors import InvalidRequest
from baton.request.generation import GuideSource

MAX_SECONDS = 5.0  # of CPU time, so that a busy machine refuses no more than an idle one
MAX_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 2 << 20  # a quarter of what the engine's threads have
_TAG = re.compile(r"<[^<>\s]{1,100}>")
_TOKEN_IDS = re.compile(r"<\[[\d,^-]+\]>")
_WARM_UP = GuideSource("json_schema", '{"pattern": "^.$"}')


class Overrun(InvalidRequest):
    """A guide needs more time than it was given."""


class _Job(msgspec.Struct):
    source: GuideSource
    force_tokens: bool
    tags: list[bytes]  # the special tokens that a grammar may name
    seconds: float


class _Outcome(msgspec.Struct):
    translation: TranslatedGuide | None = None
    refusal: str = ""
    status: int = 0  # how the process ended, if it gave neither


class Trial:
    """For one thread at a time. The child starts on first use, and exits when its input closes."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def translate(self, source: GuideSource, vocabulary: Vocabulary, seconds: float) -> TranslatedGuide:
        """A grammar's ordinary faults are left to the real compilation."""
        named = {tag.encode() for each in (source, *source.parts) for tag in _TAG.findall(each.text)}
        tags = [vocabulary.tokens[token_id] for token_id in vocabulary.special_ids]
        outcome = self._ask(_Job(source, vocabulary.forces_tokens, [tag for tag in tags if tag in named], seconds))
        if outcome.translation is not None:
            return outcome.translation
        if outcome.refusal:
            raise InvalidRequest(outcome.refusal)
        if outcome.status == -signal.SIGPROF:
            raise Overrun(f"{describe(source)} cannot be used: it takes more than {seconds:g} s to compile")
        if outcome.status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
            breach = f"it nests too deeply, or takes more than {MAX_MEMORY_BYTES >> 20} MiB to compile"
            raise InvalidRequest(f"{describe(source)} cannot be used: {breach}")
        raise ChildProcessError(f"the process that tries new guides ended with status {outcome.status}")

    def close(self) -> None:
        if self._child is not None:
            with contextlib.suppress(BrokenPipeError), self._child:
                self._child.kill()
            self._child = None

    def _ask(self, job: _Job) -> _Outcome:
        if self._child is None or self._child.poll() is not None:
            self.close()
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        child = self._child
        assert child.stdin and child.stdout
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(msgspec.json.encode(job) + b"\n")
            child.stdin.flush()
        if (line := child.stdout.readline()).endswith(b"\n"):
            return msgspec.json.decode(line, type=_Outcome)
        self.close()
        return _Outcome(status=child.returncode)


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for limit, size in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, MAX_MEMORY_BYTES)):
        with contextlib.suppress(ValueError, OSError):  # macOS has no limit on address space
            resource.setrlimit(limit, (size, size))
    threading.stack_size(_STACK_BYTES)
    _tried(_Job(_WARM_UP, False, [], 0))  # so that no job pays for imports and tables
    for line in sys.stdin.buffer:
        if (pid := os.fork()) == 0:
            thread = threading.Thread(target=_run, args=(line,))
            thread.start()
            thread.join()
            os._exit(1)
        if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            _reply(_Outcome(status=status))


def _run(line: bytes) -> None:
    job = msgspec.json.decode(line, type=_Job)
    signal.setitimer(signal.ITIMER_PROF, job.seconds)  # its default action ends the process
    try:
        outcome = _Outcome(_tried(job))
    except InvalidRequest as error:
        outcome = _Outcome(refusal=error.message)
    except MemoryError:
        os.abort()
    except BaseException as error:  # a Rust panic is no `Exception`
        outcome = _Outcome(refusal=f"{describe(job.source)} cannot be used: {error!r:.300}")
    signal.setitimer(signal.ITIMER_PROF, 0)
    _reply(outcome)
    os._exit(0)


def _tried(job: _Job) -> TranslatedGuide:
    """A vocabulary of single bytes stands in for the model's, which would take long to load."""
    translation = translate(job.source, job.force_tokens)
    tokens = [*(bytes([byte]) for byte in range(256)), b"<eos>", b"<any>", *job.tags]
    with contextlib.suppress(InvalidRequest):
        Matcher.compile(
            _TOKEN_IDS.sub("<[257]>", translation.grammar), Vocabulary(tokens, range(256, len(tokens)), [256])
        )
    return translation


def _reply(outcome: _Outcome) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(outcome) + b"\n")
    sys.stdout.buffer.flush()
