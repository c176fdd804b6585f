"""Messages in, text and tool calls out. Text lives here: engines see token ids and guides only."""

from baton.frontend.choice import Choice, ToolCall, Update
from baton.frontend.frontend import Frontend, Frontends
from baton.frontend.options import Options, parse_defaults
from baton.frontend.prompts import Conversation, Prompt
from baton.frontend.run import Run

__all__ = [
    "Choice",
    "Conversation",
    "Frontend",
    "Frontends",
    "Options",
    "Prompt",
    "Run",
    "ToolCall",
    "Update",
    "parse_defaults",
]
