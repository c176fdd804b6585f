"""The OpenAI API, with the routes that vLLM's clients also expect. `llm_endpoints` adds the other dialects'."""

from functools import partial

from baton.api.anthropic import anthropic_endpoints
from baton.api.endpoint import Endpoint
from baton.api.metrics import metrics_endpoint
from baton.api.openai import bodies, replies
from baton.api.openai.chat import chat
from baton.api.openai.completions import complete
from baton.api.openai.models import describe_model, health, list_models
from baton.api.openai.responses import responses_endpoints
from baton.api.openai.tokens import detokenize, tokenize, tokenizer_info
from baton.api.retrieval import retrieval_endpoints
from baton.frontend import Frontends


def llm_endpoints(frontends: Frontends) -> list[Endpoint]:
    completion = partial(Endpoint, body=bodies.CompletionBody, reply=replies.Completion, event=replies.Completion)
    return [
        Endpoint(
            "POST",
            "/v1/chat/completions",
            partial(chat, frontends),
            summary="Answer a conversation",
            body=bodies.ChatBody,
            reply=replies.ChatCompletion,
            event=replies.ChatChunk,
        ),
        completion("POST", "/v1/completions", partial(complete, frontends), summary="Continue text or token ids"),
        completion(
            "POST",
            "/v1/engines/{name:path}/completions",
            partial(complete, frontends),
            summary="The same as /v1/completions, at the address that older clients use",
        ),
        *responses_endpoints(frontends),
        *anthropic_endpoints(frontends),
        *retrieval_endpoints(frontends),
        Endpoint("GET", "/v1/models", partial(list_models, frontends), summary="List models", reply=replies.ModelList),
        Endpoint(
            "GET",
            "/v1/models/{name:path}",
            partial(describe_model, frontends),
            summary="Describe one model",
            reply=replies.ModelCard,
        ),
        Endpoint(
            "POST",
            "/tokenize",
            partial(tokenize, frontends),
            summary="Turn a prompt or a conversation into token ids",
            body=bodies.TokenizeBody,
            reply=replies.Tokenized,
        ),
        Endpoint(
            "POST",
            "/detokenize",
            partial(detokenize, frontends),
            summary="Turn token ids into text",
            body=bodies.DetokenizeBody,
            reply=replies.Detokenized,
        ),
        Endpoint(
            "GET",
            "/tokenizer_info",
            partial(tokenizer_info, frontends),
            summary="The tokenizer's special tokens and the chat template",
            reply=replies.TokenizerInfo,
        ),
        Endpoint(
            "GET",
            "/health",
            partial(health, frontends),
            summary="200 when a request can be served, otherwise 503",
            access="public",
            quiet=True,
        ),
        metrics_endpoint(frontends.router.metrics),
    ]
