"""`baton batch`: answer a file of requests, with a model in this process or at a server."""

import asyncio
import contextlib
import logging
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from baton.cli.options import flag
from baton.cli.serving.lineup import EngineFlags
from baton.engine.config import EngineConfig
from baton.request.errors import SetupError

if TYPE_CHECKING:
    from baton.batch import Tally, Worklist


def batch(
    *,
    requests: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="One request a line, in OpenAI's batch format.")],
    replies: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Rows that it has already are not run again.")],
    model: Annotated[str | None, flag("Model", "A Hugging Face name, a folder or a .gguf file, to run here.")] = None,
    served_name: Annotated[str | None, flag("Model", "Its name in the requests.", "--served-model-name")] = None,
    sampling_defaults: Annotated[
        str | None, flag("Model", """JSON for settings that a request leaves out: '{"top_p": 0.9}'.""")
    ] = None,
    engine: EngineFlags,
    url: Annotated[str | None, flag("Server", "Send the requests to this server instead.")] = None,
    api_key: Annotated[str | None, flag("Server", "Its API key.")] = None,
    concurrency: Annotated[int, typer.Option(help="Requests under way at once.", min=1, max=4096)] = 128,
) -> None:
    """Answer a file of requests. Run the same command again to go on after a stop.

    \b
    Examples:
      baton batch in.jsonl out.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8
      baton batch in.jsonl out.jsonl --url http://127.0.0.1:8000
    """
    from baton.batch import Tally, open_worklist

    if bool(model) == bool(url):
        raise SetupError("give either --model MODEL, to run it here, or --url URL, to use a server")
    if url and (served_name or sampling_defaults or engine != EngineFlags()):
        raise SetupError("with --url the server has the model: give its flags, such as --quantize, to `baton serve`")
    began = time.monotonic()
    with open_worklist(requests, replies) as worklist:
        if worklist.done == worklist.total:
            tally = Tally()
        elif model:
            # Rows wait in the worklist, so the engine refuses none.
            config = EngineConfig(model=model, served_name=served_name, **asdict(replace(engine, max_waiting=2**31)))
            tally = _run_here(worklist, config, sampling_defaults, concurrency)
        else:
            tally = asyncio.run(_run_at(worklist, url or "", api_key, concurrency))
    earlier = f"; {worklist.done} were there already" if worklist.done else ""
    failed = f" {count} of all {worklist.total} have an `error`." if (count := tally.failed + worklist.failed) else ""
    print(
        f"Wrote {tally.written} rows to {replies} in {time.monotonic() - began:.1f} s{earlier}.{failed}",
        file=sys.stderr,
    )


def _run_here(worklist: "Worklist", config: EngineConfig, defaults: str | None, concurrency: int) -> "Tally":
    from baton.batch import in_process, run_job
    from baton.frontend import parse_defaults
    from baton.llm.host import Host

    logging.getLogger("baton.requests").setLevel(logging.WARNING)  # or a line a row would bury the progress
    with contextlib.closing(Host(config, parse_defaults(defaults))) as host:
        return host.call(lambda _: run_job(worklist, in_process(host.frontends), concurrency))


async def _run_at(worklist: "Worklist", url: str, api_key: str | None, concurrency: int) -> "Tally":
    from baton.batch import over_http, run_job

    async with over_http(url, api_key) as sender:
        return await run_job(worklist, sender, concurrency)
