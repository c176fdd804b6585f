"""`baton chat`: talk to a server, or to a model that is served for as long as the chat lasts."""

import asyncio
import contextlib
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from baton.cli.chat_server import private_server
from baton.cli.client import Client, ServerError, TimedReply, printable
from baton.cli.options import flag
from baton.request.errors import SetupError

_DEFAULT_URL = "http://127.0.0.1:8000"
_HOST_AND_PORT = re.compile(r"([\w.-]+|\[[\w:]+\]):\d+(/.*)?")
_HELP = "/clear forgets the chat, /undo its last turn. Ctrl-C stops a reply; Ctrl-D or /exit leaves."


def chat(
    target: Annotated[
        str, typer.Argument(metavar="[MODEL|URL]", help="A model to load, or an OpenAI-compatible server.")
    ] = _DEFAULT_URL,
    system: Annotated[str | None, flag("Replies", "The system message.")] = None,
    temperature: Annotated[float | None, flag("Replies", "Default: the server's.", min=0, max=2)] = None,
    max_tokens: Annotated[int | None, flag("Replies", "The longest reply. Default: the server's.", min=1)] = None,
    seed: Annotated[int | None, flag("Replies", "With one seed, the same chat gets the same replies.")] = None,
    model: Annotated[str | None, flag("With a URL", "Default: the first that the server lists.")] = None,
    api_key: Annotated[str | None, flag("With a URL", "The server's bearer token.")] = None,
    quantize: Annotated[
        Literal["none", "int8", "int4"], flag("With a MODEL", "none keeps the weights as stored.")
    ] = "none",
) -> None:
    """Chat in the terminal.

    \b
    Examples:
      baton chat HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8
      baton chat http://127.0.0.1:8000 --system "Answer in one sentence."
      echo "Name three rivers." | baton chat > rivers.txt

    With a MODEL, the variables of `baton serve` apply too, such as BATON_THREADS.
    """
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    with contextlib.ExitStack() as stack:
        if "://" in target or (_HOST_AND_PORT.fullmatch(target) and not Path(target).exists()):
            client = Client(target, api_key)
        else:
            _note(f"Loading {target} ...")
            client, model = Client(*stack.enter_context(private_server(target, quantize))), None
        settings = {"model": model or _first_model(client), "temperature": temperature, "seed": seed}
        settings = {name: value for name, value in (settings | {"max_tokens": max_tokens}).items() if value is not None}
        conversation = _Conversation(client, settings, system)
        if sys.stdin.isatty():
            _note(f"{settings['model']}\n{_HELP}")
            _interact(conversation)
        elif message := sys.stdin.read().removeprefix("\ufeff").strip():
            if not conversation.say(message):
                raise KeyboardInterrupt
        else:
            raise SetupError("standard input is empty, so there is nothing to send")


def _first_model(client: Client) -> str:
    try:
        return asyncio.run(client.models())[0]
    except ServerError as error:
        if error.reason == "connection":
            raise SetupError(f"{error}. Start `baton serve MODEL`, or run `baton chat MODEL`.") from error
        raise


class _Conversation:
    def __init__(self, client: Client, settings: dict[str, Any], system: str | None) -> None:
        self.turns: list[dict[str, str]] = []  # the user's and the assistant's, in pairs
        self._client = client
        self._settings = settings
        self._opening = [{"role": "system", "content": system}] if system else []
        self._thinking = False
        self._line_is_open = False

    def say(self, text: str) -> bool:
        """False if Ctrl-C stopped the reply, which is then kept as far as it came. An error changes nothing."""
        asked, turns, stopped = {"role": "user", "content": text}, self.turns, False
        while True:
            reply = TimedReply()
            body = self._settings | {"messages": [*self._opening, *turns, asked]}
            try:
                asyncio.run(self._client.stream("/v1/chat/completions", body, reply, self._show))
            except KeyboardInterrupt:
                stopped = self._line_is_open = True  # the terminal has echoed ^C
            except ServerError as error:
                if error.reason != "context_length_exceeded" or not turns:
                    raise
                turns = turns[2:]
                continue
            finally:
                if self._line_is_open:
                    print(flush=True)
                self._thinking = self._line_is_open = False
            break
        if forgotten := (len(self.turns) - len(turns)) // 2:
            _note(f"The context is full: forgot the oldest {'turn' if forgotten == 1 else f'{forgotten} turns'}.")
        self.turns = [*turns, asked, {"role": "assistant", "content": reply.text}] if reply.text else turns
        _note(", ".join(_figures(reply, stopped)))
        return not stopped

    def _show(self, reasoning: str, text: str) -> None:
        if reasoning:
            self._thinking = True
            typer.secho(printable(reasoning), dim=True, nl=False, err=True)
        if text and self._thinking:
            self._thinking = False
            typer.echo(err=True)
        print(printable(text), end="", flush=True)
        self._line_is_open = not text.endswith("\n")


def _interact(conversation: _Conversation) -> None:
    with contextlib.suppress(ImportError):
        import readline  # gives `input` editing and history

        readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one message
    while True:
        try:
            match line := input("\n> ").strip():
                case "/exit" | "/quit":
                    return
                case "/clear":
                    conversation.turns.clear()
                    _note("Forgot the chat.")
                case "/undo":
                    _note("Forgot the last turn." if conversation.turns else "There is nothing to undo.")
                    del conversation.turns[-2:]
                case _ if re.fullmatch(r"/[\w?]+", line):
                    _note(_HELP)
                case _ if line:
                    conversation.say(line)
        except ServerError as error:
            typer.secho(error.message, fg="red", err=True)
        except KeyboardInterrupt:
            _note("\nCtrl-D or /exit leaves.")
        except EOFError:
            print()
            return


def _figures(reply: TimedReply, stopped: bool) -> Iterator[str]:
    if stopped or reply.finish_reason == "length":
        yield "stopped" if stopped else "cut at the token limit"
    about = "about " if reply.usage.completion_tokens is None and reply.tokens else ""
    yield f"{about}{reply.tokens} token{'s' * (reply.tokens != 1)}"
    if pace := reply.seconds_per_token:
        yield f"{1 / pace:.1f} tokens/s"
    if first := reply.first_token_seconds:
        yield f"first after {first:.2f} s"
    if len(reply.engines) > 1:
        yield " then ".join(reply.engines)


def _note(text: str) -> None:
    """On standard error, so that standard output holds the replies alone."""
    typer.secho(printable(text), dim=True, err=True)
