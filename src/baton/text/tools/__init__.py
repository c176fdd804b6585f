"""Tool calls and reasoning: how they are asked for, enforced and read back.

For one chat request:

    use = ToolUse.from_request(tools, tool_choice, parallel_tool_calls)
    prompt = ...  # the template, rendered with the first of `histories` and of `tool_lists` that it takes
    plan = plan_reply(tokenizer, habits, thinking, use, answer)

Then `plan.guide` goes in the request, and each choice's text goes through its own `plan.parser()`.
"""

from baton.text.tools.habits import Habits
from baton.text.tools.history import histories, tool_lists
from baton.text.tools.parser import CallArguments, CallStarted, Content, Delta, Reasoning, ReplyParser
from baton.text.tools.plan import ReplyPlan, plan_reply
from baton.text.tools.use import ToolUse

__all__ = [
    "CallArguments",
    "CallStarted",
    "Content",
    "Delta",
    "Habits",
    "Reasoning",
    "ReplyParser",
    "ReplyPlan",
    "ToolUse",
    "histories",
    "plan_reply",
    "tool_lists",
]
