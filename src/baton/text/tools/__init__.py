"""Tool calls and reasoning: how they are asked for, enforced and read back.

For one chat request:

    use = ToolUse.from_request(tools, tool_choice, parallel_tool_calls)
    messages, template_tools = prepare_chat(template, messages, use)
    prompt = ...  # the template, rendered with those two
    plan = plan_reply(tokenizer, template, prompt, use, answer)

Then `plan.guide` goes in the request, and each choice's text goes through its own `plan.parser()`.
"""

from baton.text.tools.parser import CallArguments, CallStarted, Content, Delta, Reasoning, ReplyParser
from baton.text.tools.plan import ReplyPlan, plan_reply
from baton.text.tools.prompt import prepare_chat
from baton.text.tools.use import ToolUse

__all__ = [
    "CallArguments",
    "CallStarted",
    "Content",
    "Delta",
    "Reasoning",
    "ReplyParser",
    "ReplyPlan",
    "ToolUse",
    "plan_reply",
    "prepare_chat",
]
