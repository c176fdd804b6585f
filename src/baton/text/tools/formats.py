"""How each model family spells a tool call, and how to tell the family from its chat template."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CallFormat:
    """Calls are spelled `marker lead CALL (between CALL)* end`, and each CALL is `head NAME neck ARGUMENTS tail`.

    Each field is a run of pieces. A piece is one lexeme of the grammar, and is written as one token
    where the tokenizer has an added token of that name.
    """

    marker: str
    lead: tuple[str, ...]
    head: tuple[str, ...]
    neck: tuple[str, ...]
    tail: tuple[str, ...]
    between: tuple[str, ...]
    end: tuple[str, ...] = ()
    quoted_name: bool = True
    bare: bool = False  # calls come only at the start of a reply, and the marker may be left out

    def spell_name(self, name: str) -> str:
        return f'"{name}"' if self.quoted_name else name

    def spell(self, calls: list[tuple[str, str]]) -> str:
        """The text of calls, each given as its name and its arguments in JSON."""
        head, neck, tail = "".join(self.head), "".join(self.neck), "".join(self.tail)
        body = "".join(self.between).join(head + self.spell_name(name) + neck + text + tail for name, text in calls)
        return self.marker + "".join(self.lead) + body + "".join(self.end)


_NAME_KEY = ("{", '"name"', ": ")
_ARGUMENTS_KEY = (", ", '"arguments"', ": ")

HERMES = CallFormat(
    marker="<tool_call>",
    lead=("\n",),
    head=_NAME_KEY,
    neck=_ARGUMENTS_KEY,
    tail=("}", "\n", "</tool_call>"),
    between=("\n", "<tool_call>", "\n"),
)
LLAMA3 = CallFormat(
    marker="<|python_tag|>",
    lead=(),
    head=_NAME_KEY,
    neck=(", ", '"parameters"', ": "),
    tail=("}",),
    between=("; ",),
    bare=True,
)
MISTRAL = CallFormat(
    marker="[TOOL_CALLS]",
    lead=("[",),
    head=_NAME_KEY,
    neck=_ARGUMENTS_KEY,
    tail=("}",),
    between=(", ",),
    end=("]",),
)
MISTRAL_ARGS = CallFormat(  # Mistral Small 3.2 and later
    marker="[TOOL_CALLS]",
    lead=(),
    head=(),
    neck=("[ARGS]",),
    tail=(),
    between=("[TOOL_CALLS]",),
    quoted_name=False,
)
GENERIC = HERMES  # what the generic prompt teaches to a model that has no format of its own

_XML_ARGUMENTS = ("<function=", "<arg_key>", "<invoke ")  # other formats, which borrow the markers above


def native_format(template: str) -> CallFormat | None:
    """None if the template has no tools, or spells calls in a way that is not known here."""
    if "tools" not in template or any(tag in template for tag in _XML_ARGUMENTS):
        return None
    if "[TOOL_CALLS]" in template:
        return MISTRAL_ARGS if "[ARGS]" in template else MISTRAL
    if "<tool_call>" in template:
        return HERMES
    if "<|start_header_id|>" in template and "ipython" in template:
        return LLAMA3
    return None
