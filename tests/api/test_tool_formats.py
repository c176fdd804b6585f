"""An agent's loop in each dialect, through the official SDKs, with each family's own chat template and call format."""

import json

import pytest
from msgspec.structs import replace

from baton.api.openai import llm_endpoints
from baton.frontend import Conversation, Frontends
from baton.request.events import Tokens
from tests.api.harness import ScriptedRouter, says, serving, started
from tests.api.test_dialects import MORE_TO_MUTATE, ONE_CONVERSATION, mutations
from tests.guides.support import accepts, engine_guides
from tests.text.tools.test_real_templates import ARGUMENTS, ENDS, START, TOOLS, call, renderer_of, source_of, vocabulary

TEMPLATES = "qwen3 qwen3_5_think gemma4_v10 gptoss lfm2_2_5_v3 glm4_7 llama3_1 mistral_medium_3_5"
FUNCTION, (SYSTEM, QUESTION) = TOOLS[0]["function"], START
PATCH = "*** Add: a.py\n+print(\"é\\n\", {1: '<b>'})\n*** End"
GRAMMAR = {"syntax": "lark", "definition": 'start: "*** Add: " /[a-z.]+/ "\\n" line+ "*** End"\nline: "+" /.*/ "\\n"'}


class Model:
    """Says what its template would have it say, a token at a time."""

    def __init__(self, name):
        self.name, self.tokenizer, self.router = name, vocabulary(None), ScriptedRouter(name)
        files = self.tokenizer.files | {"chat_template.jinja": source_of(name)}
        files["tokenizer_config.json"] = json.dumps({"bos_token": "<s>", "eos_token": "</s>"})
        sizes = {"context": 8192, "kv_tokens": 8192, "vocab_size": self.tokenizer.vocab_size}
        self.router.models[name] = replace(self.router.models[name], files=files, **sizes)

    def will_call(self, arguments):
        self.router.script, self.router.generations = self._script, []
        before, plan = self._render([])
        thought = "Hm" if plan.shape.thinking != "never" else None
        reply = self._render(call(1, json.dumps(arguments), reasoning_content=thought))[0].removeprefix(before)
        self.reply = reply[: min(reply.index(end) for end in ENDS if end in reply)]
        self.thoughts = ["Hm"] * ("Hm" in self.reply)

    def check_two_turns(self):
        """The guide allowed the reply, and the second prompt goes on from the first and from that reply."""
        first, second = (generation.requests[0] for generation in self.router.generations)
        token_ids = self.tokenizer.encode(self.reply)
        assert accepts(engine_guides(self.tokenizer, False).matcher(first.guide), token_ids)
        expected, text = (self.tokenizer.decode(ids, False) for ids in ([*first.prompt, *token_ids], second.prompt))
        assert text.startswith(expected) and "It is written." in text[len(expected) :]

    def _render(self, more):
        return renderer_of(self.name).render(Conversation(messages=START + more, tools=TOOLS, reasoning_effort="high"))

    async def _script(self, requests):
        (request,) = requests
        yield [started(request)]
        for token_id in self.tokenizer.encode(self.reply):
            yield [Tokens(request.id, [token_id])]
        yield [Tokens(request.id, list(self.tokenizer.eos_ids[:1]), None, "stop")]


@pytest.fixture(scope="module", params=TEMPLATES.split())
def served(request):
    model = Model(request.param)
    with serving(llm_endpoints(Frontends(model.router))) as site:
        yield model, site


@pytest.mark.parametrize("stored", [False, True])
def test_responses(served, stored):
    model, site = served
    model.will_call(ARGUMENTS)
    ask = {"model": model.name, "instructions": SYSTEM["content"], "reasoning": {"effort": "high"}}
    ask["tools"] = [{"type": "function", **FUNCTION}]
    with site.client(strict=True) as client:
        events = list(client.responses.create(**ask, input=[QUESTION], stream=True))
        response = events[-1].response
        *thoughts, called = response.output
        assert [thought.content[0].text for thought in thoughts] == model.thoughts
        assert (called.name, json.loads(called.arguments)) == ("write", ARGUMENTS)
        assert "".join(e.delta for e in events if e.type.endswith("arguments.delta")) == called.arguments

        history, previous = ([], response.id) if stored else ([QUESTION, *response.output], None)
        result = {"type": "function_call_output", "call_id": called.call_id, "output": "It is written."}
        again = client.responses.create(**ask, input=[*history, result], previous_response_id=previous)
    assert again.output[-1].arguments == called.arguments
    model.check_two_turns()


def test_a_custom_tool_in_responses(served):
    model, site = served
    model.will_call({"input": PATCH})
    ask = {"model": model.name, "instructions": SYSTEM["content"], "reasoning": {"effort": "high"}}
    ask["tools"] = [{"type": "custom", "name": "write", "format": {"type": "grammar", **GRAMMAR}}]
    with site.client(strict=True) as client:
        output = list(client.responses.create(**ask, input=[QUESTION], stream=True))[-1].response.output
        assert (output[-1].type, output[-1].input) == ("custom_tool_call", PATCH)
        result = {"type": "custom_tool_call_output", "call_id": output[-1].call_id, "output": "It is written."}
        client.responses.create(**ask, input=[QUESTION, *output, result])
    model.check_two_turns()
    guide = engine_guides(model.tokenizer, False).matcher(model.router.generations[0].requests[0].guide)
    assert not accepts(guide, model.tokenizer.encode(model.reply.replace("+print", "print")))


def test_messages(served):
    model, site = served
    model.will_call(ARGUMENTS)
    ask = {"model": model.name, "system": SYSTEM["content"], "max_tokens": 999, "output_config": {"effort": "high"}}
    ask["tools"] = [{"name": "write", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}]
    with site.anthropic() as client:
        with client.messages.stream(**ask, messages=[QUESTION]) as stream:
            message = stream.get_final_message()
        *thoughts, called = message.content
        assert [thought.thinking for thought in thoughts] == model.thoughts
        assert (message.stop_reason, called.name, called.input) == ("tool_use", "write", ARGUMENTS)

        result = {"type": "tool_result", "tool_use_id": called.id, "content": "It is written."}
        history = [QUESTION, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
        assert client.messages.create(**ask, messages=history).content[-1].input == ARGUMENTS
    model.check_two_turns()


def test_no_mutation_of_a_body_is_a_server_error(served):
    model, site = served
    model.router.script = says("Hello")
    for path, body in ONE_CONVERSATION.items():
        assert site.send("POST", path, body).status == 200
        for mutated in mutations(body | MORE_TO_MUTATE[path], 10, seed=model.name):
            reply = site.send("POST", path, mutated)
            assert reply.status in (200, 400, 404), (mutated, reply.data)
