"""Reply bodies. A field that is unset, or at its default in a struct that omits defaults, is not sent."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from baton.request.commands import Task


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    reasoning_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class Envelope(Struct, kw_only=True):
    id: str
    created: int
    model: str
    system_fingerprint: str
    weight_version: int
    weight_versions: list[int] | UnsetType = UNSET  # all that had a part in it, if an update came in between
    usage: Usage | UnsetType | None = UNSET
    engines: list[str] | UnsetType = UNSET  # on a chunk that finishes a choice, since headers cannot tell of a move


Reply = Envelope


class TokenScore(Struct):
    token: str
    logprob: float
    bytes: list[int]


class ChosenTokenScore(TokenScore):
    top_logprobs: list[TokenScore]


class RankedScore(Struct):
    logprob: float
    rank: int | None
    decoded_token: str


PromptScores = list[dict[int, RankedScore] | None]  # by token id; the first token has none


class ChatLogprobs(Struct):
    content: list[ChosenTokenScore]
    refusal: None = None


class FunctionCall(Struct, omit_defaults=True, kw_only=True):
    name: str | None = None
    arguments: str


class CustomCall(Struct, omit_defaults=True, kw_only=True):
    name: str | None = None
    input: str


class ChatCall(Struct, omit_defaults=True, kw_only=True):
    index: int | None = None  # in a stream, where id, type and name come once
    id: str | None = None
    type: Literal["function", "custom"] | None = None
    function: FunctionCall | None = None
    custom: CustomCall | None = None


class ChatMessage(Struct, kw_only=True):
    """Whole, or a stream's delta. Clients know reasoning by either of its two names."""

    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    refusal: UnsetType | None = UNSET
    reasoning_content: str | UnsetType = UNSET
    reasoning: str | UnsetType = UNSET
    tool_calls: list[ChatCall] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None
    token_ids: list[int] | UnsetType = UNSET


class ChatCompletion(Envelope, kw_only=True):
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatChoice]
    prompt_logprobs: PromptScores | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class ChatChunkChoice(Struct):
    index: int
    delta: ChatMessage
    logprobs: ChatLogprobs | None = None
    finish_reason: str | None = None
    token_ids: list[int] | UnsetType = UNSET


class ChatChunk(Envelope, kw_only=True):
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    choices: list[ChatChunkChoice]
    prompt_logprobs: PromptScores | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET


class CompletionLogprobs(Struct):
    """A prompt's first token has no score."""

    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []
    text_offset: list[int] = []


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None
    token_ids: list[int] | UnsetType = UNSET
    prompt_token_ids: list[int] | UnsetType = UNSET
    prompt_logprobs: PromptScores | UnsetType = UNSET


class Completion(Envelope, kw_only=True):
    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]


class ModelCard(Struct):
    id: str
    created: int
    max_model_len: int | UnsetType = UNSET  # this and the next are known while the model is loaded
    task: Task | UnsetType = UNSET
    parent: str | None = None  # an adapter's base
    object: Literal["model"] = "model"
    owned_by: str = "baton"


class ModelList(Struct):
    data: list[ModelCard]
    models: list[ModelCard] = []  # empty: Codex looks here for settings of its own, and complains if it is missing
    object: Literal["list"] = "list"


class Tokenized(Struct):
    tokens: list[int]
    count: int
    max_model_len: int
    token_strs: list[str] | None


class Detokenized(Struct):
    prompt: str


class TokenizerInfo(Struct):
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None
    model_max_length: int
    vocab_size: int
