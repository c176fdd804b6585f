"""A model's chat template, rendered to the same text as `transformers` renders it."""

import json
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.request.errors import InvalidRequest

Message = dict[str, Any]


class ChatTemplate:
    """Compiled on first use, so a model with a broken template can still complete plain text."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if not self.source.strip():
            fault = "That is a fault of the model's files: restore its chat_template.jinja, or use /v1/completions"
            raise InvalidRequest(f"The model's chat template is empty. {fault}.")
        context = {**self._special_tokens, "documents": None, "add_generation_prompt": add_generation_prompt}
        try:
            return self._compiled.render({**context, **(variables or {}), "messages": messages, "tools": tools})
        except jinja2.TemplateSyntaxError as error:
            raise InvalidRequest(f"The model's chat template is broken at line {error.lineno}: {error}") from None
        except Exception as error:  # a template is a program, and it fails in any way on input that it did not expect
            raise InvalidRequest(f"The model's chat template refused `messages`: {error}", "messages") from None

    def render_unfinished(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """End inside the last message, for the model to go on with it."""
        mark = secrets.token_hex(16)
        if isinstance(content := messages[-1]["content"], list):
            content = [*content[:-1], {**content[-1], "text": f"{content[-1]['text']}{mark} "}]
        last = {**messages[-1], "content": content if isinstance(content, list) else f"{content}{mark} "}
        text, found, rest = self.render([*messages[:-1], last], tools, False, variables).rpartition(mark)
        if not found:
            reason = "the model's chat template leaves the last message out"
            raise InvalidRequest(f"`continue_final_message` cannot be used: {reason}.", "continue_final_message")
        return text if rest.startswith(" ") else text.rstrip()  # the space shows whether the template trims

    @cached_property
    def _compiled(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        return environment.from_string(self.source)


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    # In pieces, since `json.dumps` would hold the GIL for the whole of a large value.
    return "".join(json.JSONEncoder(ensure_ascii=ensure_ascii, **options).iterencode(value))


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
