"""POST /v1/chat/completions."""

from collections.abc import Iterator

from baton.api.dialect import frontend_for
from baton.api.endpoint import Call
from baton.api.openai.bodies import ChatBody
from baton.api.openai.logprobs import chat_logprobs, prompt_scores
from baton.api.openai.replies import (
    ChatCall,
    ChatChoice,
    ChatChunk,
    ChatChunkChoice,
    ChatCompletion,
    ChatMessage,
    CustomCall,
    Envelope,
    FunctionCall,
)
from baton.api.openai.unsupported import refuse_unsupported, unsupported
from baton.api.openai.writer import Writer, options_of
from baton.api.responses import Stream
from baton.frontend import (
    CallArguments,
    CallStarted,
    Choice,
    Content,
    Frontend,
    Frontends,
    Reasoning,
    Run,
    ToolCall,
    Update,
)
from baton.frontend.options import MAX_TOP_LOGPROBS, check_range
from baton.request.errors import InvalidRequest


async def chat(frontends: Frontends, call: Call) -> Envelope | Stream:
    body: ChatBody = call.body
    refuse_unsupported(call.json)
    if call.json.get("echo"):
        raise unsupported("echo", "Only /v1/completions echoes its prompt.")
    check_range("top_logprobs", body.top_logprobs, 0, MAX_TOP_LOGPROBS)
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    options = options_of(body, body.top_logprobs if body.logprobs else None)
    frontend = await frontend_for(frontends, call, body.model)
    prompt = await frontend.chat_prompt(body.conversation(body.guide()))
    return await _ChatWriter(call, frontend, frontend.generate([prompt], options)).respond()


class _ChatWriter(Writer):
    id_prefix = "chatcmpl"
    chunk_type = ChatChunk

    def __init__(self, call: Call, frontend: Frontend, run: Run) -> None:
        super().__init__(call, frontend, run)
        self._chat: ChatBody = call.body
        self.text_only &= not self._chat.logprobs
        self._opened = False

    def whole(self) -> ChatCompletion:
        first = self.run.choices[0]
        reply: ChatCompletion = self.envelope(ChatCompletion, first, self.parts(self._whole_choice))
        self._describe_prompt(reply, first)
        return reply

    def chunks(self, update: Update) -> Iterator[ChatChunk]:
        choice, body = update.choice, self._chat
        if not self._opened:
            self._opened = True
            yield from self._openings(choice)
        if update.deltas or (update.token_ids and (body.logprobs or body.return_token_ids)):
            part = ChatChunkChoice(choice.index, _delta(update))
            if body.logprobs:
                part.logprobs = chat_logprobs(self.names, update.token_ids, update.logprobs, body.top_logprobs)
            if body.return_token_ids:
                part.token_ids = update.token_ids
            yield self.envelope(ChatChunk, choice, [part])
        if update.finish_reason:  # in a chunk of its own: some clients do not read the delta beside it
            part = ChatChunkChoice(choice.index, ChatMessage(), None, update.finish_reason)
            last: ChatChunk = self.envelope(ChatChunk, choice, [part])
            last.engines = self.run.engines
            yield last

    def _openings(self, started: Choice) -> Iterator[ChatChunk]:
        """All choices open at once and in order, because the SDK's `stream()` appends them to a list."""
        for choice in self.run.choices:
            delta = ChatMessage(role="assistant", content=None if self._chat.tools else "")
            chunk: ChatChunk = self.envelope(ChatChunk, started, [ChatChunkChoice(choice.index, delta)])
            if choice.index == 0:
                self._describe_prompt(chunk, started)
            yield chunk

    def _describe_prompt(self, reply: ChatCompletion | ChatChunk, started: Choice) -> None:
        if self._chat.return_token_ids:
            reply.prompt_token_ids = started.prompt.token_ids
        if self._chat.prompt_logprobs is not None:
            reply.prompt_logprobs = prompt_scores(self.names, started, self._chat.prompt_logprobs)

    def _whole_choice(self, choice: Choice) -> ChatChoice:
        message = ChatMessage(role="assistant", content=choice.text, refusal=None)
        if choice.reasoning:
            message.reasoning = message.reasoning_content = choice.reasoning
        if choice.tool_calls:
            message.content = choice.text or None
            message.tool_calls = [_call(call, call.arguments) for call in choice.tool_calls]
        result = ChatChoice(choice.index, message, None, choice.finish_reason)
        if self._chat.logprobs:
            result.logprobs = chat_logprobs(self.names, choice.token_ids, choice.logprobs, self._chat.top_logprobs)
        if self._chat.return_token_ids:
            result.token_ids = choice.token_ids
        return result


def _delta(update: Update) -> ChatMessage:
    message = ChatMessage()
    begun, arguments = set[int](), dict[int, str]()  # one entry a call: clients take two in one delta for two calls
    for delta in update.deltas:
        match delta:
            case Content():
                message.content = (message.content or "") + delta.text
            case Reasoning():
                message.reasoning = message.reasoning_content = (message.reasoning or "") + delta.text
            case CallStarted():
                begun.add(delta.index)
                arguments[delta.index] = ""
            case CallArguments(index, text):
                arguments[index] = arguments.get(index, "") + text
    if arguments:
        calls = update.choice.tool_calls
        message.tool_calls = [_call(calls[index], text, index, index in begun) for index, text in arguments.items()]
    return message


def _call(call: ToolCall, text: str, index: int | None = None, is_first: bool = True) -> ChatCall:
    call_id, name = (call.id, call.name) if is_first else (None, None)
    if call.custom:
        return ChatCall(index=index, id=call_id, type="custom", custom=CustomCall(name=name, input=text))
    function = FunctionCall(name=name, arguments=text)
    return ChatCall(index=index, id=call_id, type="function" if is_first else None, function=function)
