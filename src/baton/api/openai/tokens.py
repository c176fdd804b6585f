"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

from baton.api.body import convert
from baton.api.dialect import frontend_for
from baton.api.endpoint import Call
from baton.api.openai.bodies import ChatBody, DetokenizeBody, TokenizeBody
from baton.api.openai.logprobs import TokenNames
from baton.api.openai.replies import Detokenized, Tokenized, TokenizerInfo
from baton.frontend import Frontends
from baton.frontend.frontend import MAX_TOKENIZED, in_thread_if_long
from baton.frontend.options import check_count
from baton.frontend.prompts import check_token_ids
from baton.request.errors import InvalidRequest


async def tokenize(frontends: Frontends, call: Call) -> Tokenized:
    body: TokenizeBody = call.body
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequest("Send either `prompt` or `messages`.", "prompt")
    frontend = await frontend_for(frontends, call, body.model)

    def work() -> Tokenized:
        source = convert(call.json, ChatBody).conversation() if body.prompt is None else body.prompt
        add_special_tokens = body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens
        token_ids = frontend.tokenize(source, add_special_tokens)
        names = list(map(TokenNames(frontend), token_ids)) if body.return_token_strs else None
        return Tokenized(token_ids, len(token_ids), frontend.info.context, names)

    return await in_thread_if_long(len(call.raw), work)


async def detokenize(frontends: Frontends, call: Call) -> Detokenized:
    body: DetokenizeBody = call.body
    frontend = await frontend_for(frontends, call, body.model)
    check_count("tokens", len(body.tokens), MAX_TOKENIZED, "ids")

    def work() -> Detokenized:
        check_token_ids(body.tokens, frontend.vocab_size, "tokens")
        return Detokenized(frontend.tokenizer.decode(body.tokens, skip_special=False))

    return await in_thread_if_long(len(body.tokens), work)


async def tokenizer_info(frontends: Frontends, call: Call) -> TokenizerInfo:
    frontend = await frontend_for(frontends, call, call.http.query_params.get("model"))
    named, template = frontend.tokenizer.config.get, frontend.renderer.template
    return TokenizerInfo(
        bos_token=named("bos_token"),
        eos_token=named("eos_token"),
        pad_token=named("pad_token"),
        unk_token=named("unk_token"),
        chat_template=template.source if template else None,
        model_max_length=frontend.info.context,
        vocab_size=frontend.vocab_size,
    )
