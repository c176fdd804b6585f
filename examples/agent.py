"""The OpenAI Agents SDK's tool loop against Baton: the model calls a function, reads its result, and answers.

pip install openai-agents
python examples/agent.py [URL]
"""

import sys
from typing import Literal

from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI, OpenAI


@function_tool
def get_weather(city: Literal["Oslo", "Lima"]) -> str:
    """Today's weather in a city."""
    print(f"called get_weather({city!r})")
    return {"Oslo": "It is snowing in Oslo.", "Lima": "It is sunny in Lima."}[city]


set_tracing_disabled(True)  # or the SDK sends each run to OpenAI
server = {"base_url": f"{sys.argv[1] if sys.argv[1:] else 'http://127.0.0.1:8000'}/v1", "api_key": "none"}
agent = Agent(
    name="Forecaster",
    model=OpenAIChatCompletionsModel(OpenAI(**server).models.list().data[0].id, AsyncOpenAI(**server)),
    tools=[get_weather],
    # A small model needs "required" to make its first call. The SDK goes back to "auto" after it.
    model_settings=ModelSettings(tool_choice="required", parallel_tool_calls=False, temperature=0, max_tokens=60),
)
print(Runner.run_sync(agent, "What is the weather in Lima?").final_output)
