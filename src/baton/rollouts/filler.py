"""Generate samples through a router, and put each prompt's as one group of rows."""

import asyncio
import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from baton.frontend import Choice, Conversation, Frontend, Options
from baton.frontend.remote import remote_frontend
from baton.request.errors import InvalidRequest
from baton.rollouts import background
from baton.rollouts.client import Queue
from baton.rollouts.prompts import PromptLine, read_prompts
from baton.rollouts.session import QueueSession


class Filled(NamedTuple):
    """Counts of prompts."""

    total: int
    skipped: int  # an earlier run put them
    added: int


class _PromptJob(NamedTuple):
    group: int
    entry: PromptLine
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
    **sampling: Any,
) -> Filled:
    """Put `n` samples of each prompt in `partition`. Prompts that it has had with this `n` and `seed` are skipped.

    `prompts` is a JSON Lines file, or values like its lines. `sampling` takes `max_tokens`, `temperature`, `stop` and
    the like. About `concurrency` samples are under way at once.
    """
    options = Options.of(**{**sampling, "n": n, "seed": seed, "logprobs": 0})
    jobs = list(_jobs(read_prompts(prompts), n, seed))
    urls = [engines] if isinstance(engines, str) else list(engines)
    keys = api_key or os.environ.get("BATON_API_KEY"), os.environ.get("BATON_CLUSTER_KEY")

    async def run(session: QueueSession) -> Filled:
        known = await session.tokens(partition)
        pending = [job for job in jobs if job.token not in known]
        filled, todo = Filled(len(jobs), len(jobs) - len(pending), 0), iter(pending)
        on_progress(filled)

        async def work(frontend: Frontend) -> None:
            nonlocal filled
            for job in todo:
                await session.put(partition, await _sample(frontend, job, options), token=job.token)
                filled = filled._replace(added=filled.added + 1)
                on_progress(filled)

        if pending:
            async with remote_frontend(urls, model, *keys) as frontend:
                await _all([work(frontend) for _ in range(min(len(pending), max(1, concurrency // n)))])
        return filled

    return background.run(run(queue._session))


def _jobs(entries: list[PromptLine], n: int, seed: int) -> Iterator[_PromptJob]:
    """A prompt is known by its content, so a run continues rightly after lines have been mended, added or moved."""
    seen: Counter[str] = Counter()
    for group, entry in enumerate(entries):
        content = msgspec.json.encode([entry.prompt, entry.messages], order="sorted")
        digest = hashlib.blake2b(content, digest_size=16).hexdigest()
        yield _PromptJob(group, entry, f"fill-1:{digest}:{seen[digest]}:{seed}:{n}")
        seen[digest] += 1


def _seed(job: _PromptJob, sample: int) -> int:
    return int.from_bytes(hashlib.blake2b(f"{job.token}:{sample}".encode(), digest_size=8).digest()) >> 1


async def _sample(frontend: Frontend, job: _PromptJob, options: Options) -> dict[str, Any]:
    entry, seeds = job.entry, [_seed(job, sample) for sample in range(options.n)]
    try:
        if entry.prompt is not None:
            prompt = await frontend.text_prompt(entry.prompt)
        else:
            prompt = await frontend.chat_prompt(Conversation(messages=entry.messages or []))
        runs = [frontend.generate([prompt], msgspec.structs.replace(options, n=1, seed=seed)) for seed in seeds]
        choices: list[Choice] = [choice for (choice,) in await _all([run.collect() for run in runs])]
    except InvalidRequest as error:
        raise InvalidRequest(f"{entry.where}: {error.message}", error.param) from None
    return {
        "prompt_ids": [np.array(prompt.token_ids, np.int64)] * options.n,
        "response_ids": [np.array(choice.token_ids, np.int64) for choice in choices],
        "logprobs": [np.array([logprob.value for logprob in choice.logprobs], np.float32) for choice in choices],
        "text": [choice.text for choice in choices],
        "group": np.full(options.n, job.group, np.int64),
        "seed": np.array(seeds, np.int64),
        "finish_reason": [choice.finish_reason for choice in choices],
        "weight_version": np.array([choice.weight_version for choice in choices], np.int64),
        "extra": [entry.extra] * options.n,
    }


async def _all(work: list[Any]) -> list[Any]:
    """Like `gather`, but the first error ends the rest."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
