"""Agent and RAG libraries, and llm-comply, against one real server of three small models."""

import asyncio
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pydantic

from tests.support.models import SMOLLM
from tests.support.servers import running

MODELS = (SMOLLM, "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2")
MANUAL = Path(__file__).parents[2] / "docs/clients.md"


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


def server():
    defaults = '{"temperature": 0, "max_tokens": 400}'
    return running("serve", *MODELS, "--quantize", "int8", "--kv-tokens", 8192, "--sampling-defaults", defaults)


def case_openai_agents(server):
    from agents import Agent, ModelSettings, OpenAIResponsesModel, Runner, function_tool
    from openai import AsyncOpenAI

    asked = []

    @function_tool
    def get_weather(city: Literal["Oslo", "Lima"]) -> str:
        """Today's weather in a city."""
        asked.append(city)
        return f"It is sunny in {city}."

    async def run():
        model = OpenAIResponsesModel(SMOLLM, AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none"))
        settings = ModelSettings(tool_choice="required", parallel_tool_calls=False, max_tokens=60)
        forecaster = Agent(name="Forecaster", model=model, tools=[get_weather], model_settings=settings)
        first = Runner.run_streamed(forecaster, "What is the weather in Lima?")
        async for _ in first.stream_events():
            pass
        geographer = Agent(name="Geographer", model=model, output_type=Capital)
        second = await Runner.run(geographer, "And France's capital?", previous_response_id=first.last_response_id)
        return first.final_output, second.final_output

    forecast, capital = asyncio.run(run())
    assert asked and forecast and isinstance(capital, Capital)
    return f"called get_weather({asked[0]!r}), said {forecast[:50]!r}, then {capital!r}"


def pydantic_ai_agent(model):
    """One of its tools has a schema that cannot be enforced in full."""
    from pydantic_ai import Agent

    agent = Agent(model, output_type=Capital, model_settings={"parallel_tool_calls": False, "max_tokens": 100})

    @agent.tool_plain
    def tag_file(path: Path, tags: set[str]) -> str:
        """Put tags on a file."""
        return "Done. Now give the final result."

    return repr(agent.run_sync("What is the capital of France? Call final_result.").output)


def case_pydantic_ai_over_responses(server):
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key="none")
    return pydantic_ai_agent(OpenAIResponsesModel(SMOLLM, provider=provider))


def case_pydantic_ai_over_messages(server):
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    return pydantic_ai_agent(AnthropicModel(SMOLLM, provider=AnthropicProvider(base_url=server.url, api_key="none")))


def case_the_manuals_programs_and_langchain_rag(server):
    env = {"OPENAI_BASE_URL": f"{server.url}/v1", "ANTHROPIC_BASE_URL": server.url}
    env |= {"OPENAI_API_KEY": "none", "ANTHROPIC_API_KEY": "none"}
    code = "\n".join([f"MODEL = {SMOLLM!r}", *re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.S)])
    command = [sys.executable, "-c", code.replace("http://127.0.0.1:8000", server.url)]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0 and "flowerpot" in result.stdout, result.stdout + result.stderr[-2000:]
    return repr(result.stdout.splitlines()[-1])


def comply(server, dialect):
    """Its cases for images and compaction do not apply."""
    command = [sys.executable, "-c", "from llm_comply.cli import main; main()", "--format", dialect, "--json"]
    result = subprocess.run([*command, "-u", f"{server.url}/v1", "-k", "none", "-m", SMOLLM], capture_output=True)
    cases = [
        case for case in json.loads(result.stdout)["results"] if not ("image" in case["id"] or "compact" in case["id"])
    ]
    statuses = [case["status"] for case in cases]
    assert set(statuses) <= {"passed", "skipped"}, [case for case in cases if case["status"] != "passed"]
    return f"{statuses.count('passed')} passed, {statuses.count('skipped')} skipped by the tool"


def case_llm_comply_responses(server):
    return comply(server, "open-responses")


def case_llm_comply_messages(server):
    return comply(server, "anthropic")


def case_llm_comply_chat(server):
    return comply(server, "openai-chat")
