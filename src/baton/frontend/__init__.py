"""Messages in, text and tool calls out. Text lives here: engines see token ids and guides only."""

from baton.frontend.choice import Choice, ToolCall, Update
from baton.frontend.frontend import Frontend
from baton.frontend.frontends import Frontends
from baton.frontend.guided import GuidedOptions
from baton.frontend.options import Options, parse_defaults
from baton.frontend.prompts import Conversation, Prompt
from baton.frontend.run import Run
from baton.frontend.vectors import VectorPrompt, VectorPrompts, VectorRun
from baton.text.tools import CallArguments, CallStarted, Content, Reasoning

__all__ = [
    "CallArguments",
    "CallStarted",
    "Choice",
    "Content",
    "Conversation",
    "Frontend",
    "Frontends",
    "GuidedOptions",
    "Options",
    "Prompt",
    "Reasoning",
    "Run",
    "ToolCall",
    "Update",
    "VectorPrompt",
    "VectorPrompts",
    "VectorRun",
    "parse_defaults",
]
