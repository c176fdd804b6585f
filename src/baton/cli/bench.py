"""`baton bench`: put load on any OpenAI-compatible server, and time its streams."""

import asyncio
import json
import random
import secrets
import time
from collections import Counter
from dataclasses import asdict, dataclass, replace
from typing import Annotated, Any, Literal

import typer
import uvloop
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from baton.cli.bench_report import Outcome, print_table, summarize
from baton.cli.client import Client, ServerError, TimedReply
from baton.cli.options import flag
from baton.request.errors import SetupError

# Short and common, so that each is one token in nearly any vocabulary.
_WORDS_TEXT = """time year people way day man thing woman life child world school state family student group country
problem hand part place case week company system program question work night point home water room mother area money
story fact month book eye job word business side kind head house service friend father power hour game line end"""
_WORDS = _WORDS_TEXT.split()


@dataclass(frozen=True)
class Load:
    concurrency: Annotated[
        int | None, flag("Load", "Most requests at once. Default: 1, or no limit with --rate.", min=1)
    ] = None
    rate: Annotated[float | None, flag("Load", "Requests a second, at random moments.", min=0.001)] = None
    requests: Annotated[int | None, flag("Load", "How many. Default: 4 for each at once, at least 16.", min=1)] = None
    warmup: Annotated[int, flag("Load", "Requests sent first, and not timed.", min=0)] = 1
    seed: Annotated[
        int | None, flag("Load", "For prompts and moments. Default: a new one, so no earlier run is cached.")
    ] = None
    model: Annotated[str | None, flag("Requests", "Default: the first that the server lists.")] = None
    api: Annotated[Literal["completions", "chat"], flag("Requests", "The route to call.")] = "completions"
    prompt_tokens: Annotated[int, flag("Requests", "Random words in a prompt, of about one token each.", min=1)] = 128
    shared_tokens: Annotated[int, flag("Requests", "How many of them begin every prompt alike.", min=0)] = 0
    max_tokens: Annotated[int, flag("Requests", "Tokens in a reply.", min=1)] = 64
    temperature: Annotated[float, flag("Requests", "0 is greedy.", min=0, max=2)] = 0
    ignore_eos: Annotated[bool, flag("Requests", "Ask for replies of full length; some servers refuse that.")] = True


def bench(
    url: Annotated[str, typer.Argument(metavar="URL", help="The server, with or without /v1.")],
    load: Load,
    api_key: Annotated[str | None, flag("Requests", "The server's bearer token.")] = None,
    timeout: Annotated[float, flag("Requests", "Seconds of silence until a request has failed.", min=0.001)] = 300,
    as_json: Annotated[bool, flag("Output", "Print JSON in place of the table.", "--json")] = False,
) -> None:
    """Measure a server's throughput and latency. The exit status is 1 if any request failed.

    \b
    Examples:
      baton bench http://127.0.0.1:8000 --concurrency 16
      baton bench http://127.0.0.1:8000 --rate 2 --requests 100 --api chat --json
    """
    if load.shared_tokens > load.prompt_tokens:
        raise SetupError(f"--shared-tokens {load.shared_tokens} is more than --prompt-tokens {load.prompt_tokens}")
    client = Client(url, api_key, timeout)
    load = replace(
        load,
        model=load.model or uvloop.run(client.models())[0],
        concurrency=load.concurrency or (None if load.rate else 1),
        requests=load.requests or max(16, 4 * (load.concurrency or 1)),
        seed=secrets.randbits(31) if load.seed is None else load.seed,
    )
    outcome = uvloop.run(_run(client, load))
    report = {"url": client.url, "load": asdict(load), **summarize(outcome)}
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print_table(report)
    if outcome.errors:
        raise typer.Exit(1)


async def _run(client: Client, load: Load) -> Outcome:
    assert load.requests
    chance = random.Random(load.seed)
    shared = chance.choices(_WORDS, k=load.shared_tokens)
    path = "/v1/chat/completions" if load.api == "chat" else "/v1/completions"

    def new_body() -> dict[str, Any]:
        return _body(load, " ".join(shared + chance.choices(_WORDS, k=load.prompt_tokens - load.shared_tokens)))

    for _ in range(load.warmup):  # a fault here ends the command with its cause
        await client.stream(path, new_body(), TimedReply())
    bodies = [new_body() for _ in range(load.requests)]
    replies, errors = list[TimedReply](), Counter[str]()
    room = asyncio.Semaphore(load.concurrency or load.requests)
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    progress = Progress(
        *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    )
    bar = progress.add_task("requests", total=load.requests)

    async def send(body: dict[str, Any], due: float) -> None:
        # At a rate, the clock runs from when a request was due, or waiting for room would hide a slow server.
        reply = TimedReply(sent=due) if load.rate else TimedReply()
        try:
            await client.stream(path, body, reply)
            replies.append(reply)
        except ServerError as error:
            errors[error.message] += 1
        room.release()
        progress.advance(bar)

    with progress:
        started = due = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            for body in bodies:
                while (early := due - time.perf_counter()) > 0:  # the loop's timers round to milliseconds
                    await asyncio.sleep(early)
                await room.acquire()
                tasks.create_task(send(body, due))
                due += chance.expovariate(load.rate) if load.rate else 0
        return Outcome(replies, errors, time.perf_counter() - started)


def _body(load: Load, prompt: str) -> dict[str, Any]:
    body: dict[str, Any] = {"model": load.model, "max_tokens": load.max_tokens, "temperature": load.temperature}
    if load.ignore_eos:
        body["ignore_eos"] = True
    return body | ({"messages": [{"role": "user", "content": prompt}]} if load.api == "chat" else {"prompt": prompt})
