"""`baton rollouts`: run the queue, and fill it from engines."""

import logging
import socket
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from baton.cli.options import cluster_key, flag
from baton.request.errors import SetupError, Unavailable
from baton.workers import Supervisor, Worker

if TYPE_CHECKING:
    from baton.rollouts.filler import Filled

log = logging.getLogger(__name__)
app = typer.Typer(no_args_is_help=True, help="Stream samples from engines to trainers.")

_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_LOG_SECONDS = 5

TrustedNetwork = Annotated[bool, flag("Queue", "Authenticate other hosts, but do not encrypt.", "--trusted-network")]


@app.command()
def serve(
    host: Annotated[str, flag("Queue", "Where to listen. Beyond loopback it needs BATON_CLUSTER_KEY.")] = "127.0.0.1",
    port: Annotated[int, flag("Queue", "0 takes a free one.", min=0, max=65535)] = 7000,
    units: Annotated[int, flag("Queue", "Storage processes.", min=1)] = 1,
    data: Annotated[
        Path | None, flag("Queue", "Keep the queue in this folder, so that it outlives its processes.", metavar="DIR")
    ] = None,
    capacity: Annotated[str | None, flag("Queue", "Most bytes over all units, such as 8GiB.", metavar="BYTES")] = None,
    headroom: Annotated[
        float, flag("Queue", "The share of the capacity that new rows leave for later fields.", min=0, max=0.99)
    ] = 0.6,
    sampler: Annotated[list[str] | None, flag("Queue", "A sampler of your own, FILE.py:NAME. Repeatable.")] = None,
    ray: Annotated[str | None, flag("Queue", "Run the units on the Ray cluster at this address.")] = None,
    trusted_network: TrustedNetwork = False,
) -> None:
    """Run the queue: a ledger, and storage units that hold the data in memory or under --data.

    \b
    Examples:
      baton rollouts serve --units 2 --capacity 8GiB
      baton rollouts serve --data runs/queue
      BATON_CLUSTER_KEY=SECRET baton rollouts serve --host 0.0.0.0 --units 8 --ray auto
    """
    from baton.rollouts.heap import UNIT_ENV
    from baton.rollouts.ledger import Capacity
    from baton.rollouts.ledger_server import LedgerConfig
    from baton.rollouts.unit_server import UnitConfig

    def on_exit(name: str, reason: str) -> None:
        if name == "ledger" and not data:
            raise Unavailable(f"{reason}, and every row is lost with it")

    host = f"[{host}]" if ":" in host and "[" not in host else host
    key, encrypt = cluster_key(), not trusted_network
    limit = None if capacity is None else Capacity(_bytes(capacity), headroom)
    data = data and data.expanduser().absolute()
    port = port or (_free_port() if data else 0)  # a restarted ledger must listen where its clients look
    ledger = LedgerConfig(f"tcp://{host}:{port}", limit, sampler or [], key, encrypt, data)
    with Supervisor(ray, on_exit) as supervisor:
        supervisor.catch_signals()
        supervisor.start([Worker("ledger", "baton.rollouts.ledger_server:run_ledger", ledger, restart=bool(data))])
        address, filled = supervisor.wait_ready()["ledger"]
        if host in ("0.0.0.0", "[::]"):
            address = f"tcp://{socket.gethostname() if ray else 'localhost'}:{address.rpartition(':')[2]}"
        beside_ledger = not ray or address.startswith(("tcp://127.", "tcp://[::1]"))
        unit = UnitConfig(address, host if beside_ledger else None, key, encrypt, data)
        target = "baton.rollouts.unit_server:run_unit"
        names = [f"unit-{index}" for index in range(units)]
        if data:
            _make_folders(data / name for name in names if name not in filled)
            if more := sorted(set(filled) - set(names)):
                log.info("also starting %s, for the rows that %s has there", ", ".join(more), data)
                names, units = names + more, units + len(more)
        supervisor.start([Worker(name, target, unit, on_ray=True, env=UNIT_ENV) for name in names])
        supervisor.wait_ready()
        room = f"a capacity of {limit.size:,} bytes" if limit else "no capacity limit"
        stores = f"{units} storage unit{'s' * (units > 1)}{f' in {data}' if data else ''}"
        print(f"The queue is ready at {address}, with {stores} and {room}", flush=True)
        supervisor.run()
        supervisor.stop(names)
        supervisor.stop()


@app.command()
def fill(
    prompts: Annotated[
        Path, typer.Argument(help='JSON Lines, or a JSON array, of {"prompt": ...} or {"messages": [...]}.')
    ],
    partition: Annotated[str, flag("Queue", "Where the rows go.")],
    to: Annotated[str, flag("Queue", "The queue's address.")] = "tcp://127.0.0.1:7000",
    trusted_network: TrustedNetwork = False,
    engine: Annotated[
        list[str] | None, flag("Engines", "A Baton server or router. Repeatable. Default: http://127.0.0.1:8000")
    ] = None,
    model: Annotated[str | None, flag("Engines", "Needed only if they serve several.")] = None,
    api_key: Annotated[str | None, flag("Engines", "The servers' bearer token.")] = None,
    concurrency: Annotated[int, flag("Engines", "Samples under way at once.", min=1)] = 64,
    n: Annotated[int, flag("Sampling", "Samples of each prompt.", "--n", "-n", min=1)] = 1,
    seed: Annotated[int, flag("Sampling", "Each sample's own seed is derived from it.")] = 0,
    max_tokens: Annotated[int, flag("Sampling", "Most tokens in a response.", min=1)] = 256,
    temperature: Annotated[float, flag("Sampling", "0 is greedy.")] = 1.0,
    top_p: Annotated[float, flag("Sampling", "1 keeps all.")] = 1.0,
    top_k: Annotated[int, flag("Sampling", "0 keeps all.")] = 0,
    stop: Annotated[list[str] | None, flag("Sampling", "End a response at this text. Repeatable.")] = None,
    processed_logprobs: Annotated[
        bool, flag("Sampling", "Store logprobs after temperature and filters, not raw ones.", "--processed-logprobs")
    ] = False,
    json_schema: Annotated[Path | None, flag("Guide", "Responses follow the JSON Schema in this file.")] = None,
    regex: Annotated[str | None, flag("Guide", "Responses match this regular expression.")] = None,
    grammar: Annotated[Path | None, flag("Guide", "Responses follow the grammar in this file.")] = None,
    choice: Annotated[list[str] | None, flag("Guide", "A response is one of these texts. Repeatable.")] = None,
    allow_mixed: Annotated[
        bool, flag("Queue", "Go on with older weights or other settings than the partition has.", "--allow-mixed")
    ] = False,
) -> None:
    """Generate samples into a partition. After an interruption, run it again: it goes on where it was.

    \b
    Example:
      baton rollouts fill prompts.jsonl --partition step-1 -n 8 --max-tokens 128
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from baton import rollouts

    console, logged_at = Console(stderr=True), time.monotonic()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with (
        rollouts.connect(to, trusted_network=trusted_network, timeout=10) as queue,
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar,
    ):
        line = bar.add_task("prompts", total=None)

        def show(filled: "Filled") -> None:
            nonlocal logged_at
            bar.update(line, total=filled.total, completed=filled.skipped + filled.added)
            if bar.disable and (not filled.added or time.monotonic() > logged_at + _LOG_SECONDS):
                logged_at = time.monotonic()
                log.info("%d of %d prompts", filled.skipped + filled.added, filled.total)

        filled = rollouts.fill(
            queue,
            partition,
            prompts,
            engines=engine or "http://127.0.0.1:8000",
            n=n,
            seed=seed,
            model=model,
            api_key=api_key,
            concurrency=concurrency,
            on_progress=show,
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            stop=stop,
            processed_logprobs=processed_logprobs,
            json_schema=json_schema and _read_text(json_schema),
            regex=regex,
            grammar=grammar and _read_text(grammar),
            choice=choice or None,
            allow_mixed=allow_mixed,
        )
    print(
        f"Put {filled.added * n} rows of {filled.added} prompts in {partition!r}; {filled.skipped} were there already"
    )


def _read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"cannot read {path}: {getattr(error, 'strerror', 'save it as UTF-8')}") from None
    if not text.strip():
        raise SetupError(f"{path} is empty")
    return text


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _make_folders(folders: Iterable[Path]) -> None:
    """Units do not make their own, so that one on a machine that lacks the queue's folder says so."""
    for folder in folders:
        try:
            folder.mkdir(exist_ok=True)
        except OSError as error:
            raise SetupError(f"cannot make {folder}: {error.strerror}") from None


def _bytes(text: str) -> int:
    """Such as 1000000, 1e9, 500MB or 8GiB."""
    word = text.strip().lower().removesuffix("b")
    base, word = (1024, word[:-1]) if word.endswith("i") else (1000, word)
    number = word.rstrip("kmgt")
    try:
        if (size := int(float(number) * base ** _PREFIXES[word[len(number) :]])) > 0:
            return size
    except (ValueError, KeyError, OverflowError):
        pass
    raise SetupError(f"--capacity takes a positive number of bytes, such as 1000000, 500MB or 8GiB, not {text!r}")
