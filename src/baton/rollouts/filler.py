"""Generate samples through a router, and put each prompt's as one group of rows."""

import contextlib
import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from baton.frontend import Choice, Frontend, Options, Prompt
from baton.frontend.remote import remote_frontend
from baton.request.errors import Conflict, InvalidRequest, NotFound, Overloaded, Unavailable
from baton.rollouts import background
from baton.rollouts.client import Queue
from baton.rollouts.filling.origins import Origin, OriginGuard
from baton.rollouts.filling.prompts import PromptLine, read_prompts
from baton.rollouts.filling.settings import SampleSettings, canonical_json
from baton.rollouts.retries import Retries
from baton.rollouts.session import QueueSession
from baton.rollouts.together import gather_or_cancel

log = logging.getLogger(__name__)

_MOST_RESAMPLES = 10


class Filled(NamedTuple):
    """Counts of prompts."""

    total: int
    skipped: int  # an earlier run put them
    added: int


class _PromptJob(NamedTuple):
    group: int
    line: PromptLine
    settings: SampleSettings
    token: str


def fill(
    queue: Queue,
    partition: str,
    prompts: str | os.PathLike[str] | Iterable[Any],
    *,
    engines: str | Sequence[str] = "http://127.0.0.1:8000",
    n: int = 1,
    seed: int = 0,
    model: str | None = None,
    api_key: str | None = None,
    concurrency: int = 64,
    on_progress: Callable[[Filled], object] = lambda filled: None,
    allow_mixed: bool = False,
    **sampling: Any,
) -> Filled:
    """Put `n` samples of each prompt in `partition`. Prompts that it has had with this `n` and `seed` are skipped.

    `prompts` is a JSON or JSON Lines file, or values like its entries. `sampling` takes `max_tokens`, `temperature`,
    `stop`, `json_schema`, `regex`, `tools` and the like; a prompt's own come first. About `concurrency` samples are
    under way at once. Unless `allow_mixed`, it raises `Conflict` rather than go on with older weights or other
    settings than the partition has, and it makes a sample again if the weights changed in the middle of it.
    """
    settings = SampleSettings.of_run({**sampling, "n": n, "seed": seed, "logprobs": 0})
    jobs = list(_jobs(read_prompts(prompts), settings))
    with_calls = any(job.settings.chat.get("tools") for job in jobs)
    urls = [engines] if isinstance(engines, str) else list(engines)
    keys = api_key or os.environ.get("BATON_API_KEY"), os.environ.get("BATON_CLUSTER_KEY")

    async def run(session: QueueSession) -> Filled:
        notes = await session.notes(partition)
        pending = [job for job in jobs if job.token not in notes]
        filled, todo = Filled(len(jobs), len(jobs) - len(pending), 0), iter(pending)
        on_progress(filled)

        async def work(frontend: Frontend, now: Origin, guard: OriginGuard) -> None:
            nonlocal filled
            for job in todo:
                choices = await _sample_group(frontend, job, guard)
                newest = max(choices, key=lambda choice: choice.weight_version)
                origin = Origin(now.model, newest.weight_version, newest.fingerprint, now.settings)
                note = msgspec.json.encode(origin).decode()
                await session.put_with_note(partition, _rows(job, choices, with_calls), job.token, note)
                filled = filled._replace(added=filled.added + 1)
                on_progress(filled)

        if pending:
            async with remote_frontend(urls, model, *keys) as frontend:
                now = await _present_origin(frontend, settings)
                guard = OriginGuard(partition, now, allow_mixed)
                if any(note is None and token.startswith("fill-1:") for token, note in notes.items()):
                    with contextlib.suppress(NotFound):  # an earlier release left no notes, but its rows tell
                        rows = await session.get(partition, fields=["weight_version"])
                        guard.saw(int(max(rows["weight_version"], default=0)))
                guard.check_start(_origins(notes.values()), _origins(notes.get(job.token) for job in jobs))
                workers = min(len(pending), max(1, concurrency // n))
                await gather_or_cancel([work(frontend, now, guard) for _ in range(workers)])
        return filled

    return background.run(run(queue._session))


def _jobs(lines: list[PromptLine], settings: SampleSettings) -> Iterator[_PromptJob]:
    """A prompt is known by its content, so a run continues rightly after lines have been mended, added or moved."""
    seen: Counter[str] = Counter()
    for group, line in enumerate(lines):
        with _blamed_on(line):
            own = settings.under(line.settings)
            if line.prompt is not None and own.chat.get("tools"):
                raise InvalidRequest("`tools` need `messages`, and this prompt is plain text")
        content = [line.prompt, line.messages, line.settings] if line.settings else [line.prompt, line.messages]
        digest = hashlib.blake2b(canonical_json(content), digest_size=16).hexdigest()
        token = f"fill-1:{digest}:{seen[digest]}:{settings.options.seed}:{settings.options.n}"
        yield _PromptJob(group, line, own, token)
        seen[digest] += 1


def _seeds(job: _PromptJob) -> list[int]:
    names = (f"{job.token}:{sample}".encode() for sample in range(job.settings.options.n))
    return [int.from_bytes(hashlib.blake2b(name, digest_size=8).digest()) >> 1 for name in names]


def _origins(notes: Iterable[str | None]) -> list[Origin]:
    return [msgspec.json.decode(note, type=Origin) for note in set(notes) if note]


@contextlib.contextmanager
def _blamed_on(line: PromptLine) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"{line.where}: {error.message}", error.param) from None


async def _present_origin(frontend: Frontend, settings: SampleSettings) -> Origin:
    """An adapter has a version of its own, which only an engine's answer tells."""
    version, fingerprint = frontend.info.weight_version, frontend.info.fingerprint
    if frontend.name != frontend.info.model:
        choice, _ = await _generate(frontend, Prompt([0]), Options(max_tokens=1))
        version, fingerprint = choice.weight_version, choice.fingerprint
    return Origin(frontend.name, version, fingerprint, settings.summary())


async def _sample_group(frontend: Frontend, job: _PromptJob, guard: OriginGuard) -> list[Choice]:
    async def sample(seed: int) -> Choice:
        options = msgspec.structs.replace(job.settings.options, n=1, seed=seed)
        for _ in range(_MOST_RESAMPLES):
            newest = guard.newest
            choice, versions = await _generate(frontend, prompt, options)
            guard.check_version(choice.weight_version, newest)
            guard.saw(choice.weight_version)
            if len(versions) == 1 or guard.allow_mixed:
                return choice
        raise Conflict(
            f"{job.line.where}: the weights changed in the middle of {_MOST_RESAMPLES} attempts at one sample; update"
            ' them with mode="finish", or keep such samples with --allow-mixed (in Python, allow_mixed=True)'
        )

    with _blamed_on(job.line):
        prompt = await job.settings.prompt(frontend, job.line.prompt, job.line.messages)
        return await gather_or_cancel([sample(seed) for seed in _seeds(job)])


async def _generate(frontend: Frontend, prompt: Prompt, options: Options) -> tuple[Choice, set[int]]:
    """Waits through a server's restart. Also returns the weight versions that worked on the sample."""
    retries, warned = Retries(), False
    while True:
        run = frontend.generate([prompt], options)
        try:
            return (await run.collect())[0], run.weight_versions
        except (Unavailable, Overloaded) as error:
            if not warned:
                log.warning("%s; trying again", error.message.rstrip("."))
            warned = True
            await retries.after(error, durable=True)


def _rows(job: _PromptJob, choices: list[Choice], with_calls: bool) -> dict[str, Any]:
    rows = {
        "prompt_ids": [np.array(choice.prompt.token_ids, np.int64) for choice in choices],
        "response_ids": [np.array(choice.token_ids, np.int64) for choice in choices],
        "logprobs": [np.array([logprob.value for logprob in choice.logprobs], np.float32) for choice in choices],
        "text": [choice.text for choice in choices],
        "group": np.full(len(choices), job.group, np.int64),
        "seed": np.array(_seeds(job), np.int64),
        "finish_reason": [choice.finish_reason for choice in choices],
        "weight_version": np.array([choice.weight_version for choice in choices], np.int64),
        "extra": [job.line.extra] * len(choices),
    }
    if with_calls:
        rows["tool_calls"] = [
            [{"name": call.name, "arguments": call.arguments} for call in choice.tool_calls] for choice in choices
        ]
    return rows
