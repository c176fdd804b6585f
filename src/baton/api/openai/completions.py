"""POST /v1/completions."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import cast

from baton.api.dialect import frontend_for
from baton.api.endpoint import Call
from baton.api.model_names import model_names
from baton.api.openai.bodies import CompletionBody
from baton.api.openai.logprobs import completion_logprobs, prompt_scores
from baton.api.openai.replies import Completion, CompletionChoice, Envelope
from baton.api.openai.unsupported import refuse_unsupported, unsupported
from baton.api.openai.writer import Writer, options_of
from baton.api.responses import Stream
from baton.frontend import Choice, Content, Frontend, Frontends, Prompt, Run, Update
from baton.frontend.options import MAX_N, check_count
from baton.request.errors import InvalidRequest
from baton.request.events import Logprob

DEFAULT_MAX_TOKENS = 16  # OpenAI's
MAX_REPEATED = 8_000_000  # prompt tokens and their alternatives in one reply, which is then about 300 MB


async def complete(frontends: Frontends, call: Call, lease: str | None = None) -> Envelope | Stream:
    """`call.body` is a `CompletionBody`. `lease` names KV that was sent ahead for it."""
    body: CompletionBody = call.body
    refuse_unsupported(call.json)
    if call.json.get("tools"):
        raise unsupported("tools", "Only /v1/chat/completions calls tools.")
    # Clients of /v1/engines/NAME often have a fixed name, so one that is not served here is passed over.
    in_path = call.http.path_params.get("name")
    served = in_path and any(model.name == in_path for model in model_names(frontends.router, call))
    frontend = await frontend_for(frontends, call, in_path if served else body.model)
    prompts = await prompts_of(frontend, body)
    alternatives = None if body.logprobs is None or body.logprobs is False else int(body.logprobs)
    options = options_of(body, alternatives, score_prompt=body.echo and alternatives is not None)
    options.guide = body.guide()
    if options.max_tokens is None and frontend.defaults.max_tokens is None:
        options.max_tokens = DEFAULT_MAX_TOKENS
    if body.echo or body.return_token_ids or options.prompt_logprobs:
        each = 1 + (options.logprobs or 0) * options.prompt_logprobs
        repeated = sum(len(prompt.token_ids) for prompt in prompts) * min(options.n, MAX_N) * each
        check_count("prompt", repeated, MAX_REPEATED, "tokens and alternatives to be sent back over all choices")
    run = frontend.generate(prompts, options, lease)
    return await _CompletionWriter(call, frontend, run, alternatives).respond()


async def prompts_of(frontend: Frontend, body: CompletionBody) -> list[Prompt]:
    return await frontend.text_prompts(_split(body.prompt), body.add_special_tokens)


def _split(prompt: str | list[int | str | list[int]]) -> Sequence[str | list[int]]:
    kinds = {str} if isinstance(prompt, str) else set(map(type, prompt))
    if isinstance(prompt, str) or kinds <= {int}:
        return [cast(str | list[int], prompt)]
    if int in kinds:
        raise InvalidRequest("`prompt` mixes token ids with prompts. Put each prompt's ids in a list.", "prompt")
    return cast(list[str | list[int]], prompt)


class _CompletionWriter(Writer):
    id_prefix = "cmpl"
    chunk_type = Completion

    def __init__(self, call: Call, frontend: Frontend, run: Run, alternatives: int | None) -> None:
        super().__init__(call, frontend, run)
        self._completion: CompletionBody = call.body
        self._prompts = _split(self._completion.prompt)
        self._frontend = frontend
        self._scored = scored = alternatives is not None
        self._alternatives = alternatives or 0
        self.text_only &= not scored
        self.repeats_prompt |= self._completion.echo
        # For each choice's `text_offset`: a reader of its tokens, and the characters so far.
        self._readers = [frontend.detokenizer(self._completion.skip_special_tokens) for _ in run.choices if scored]
        self._lengths = [0] * len(run.choices)

    def whole(self) -> Completion:
        parts = self.parts(
            lambda choice: self._part(
                choice, True, choice.text, choice.token_ids, choice.logprobs, choice.finish_reason
            )
        )
        return cast(Completion, self.envelope(Completion, self.run.choices[0], parts))

    def chunks(self, update: Update) -> Iterator[Completion]:
        text = "".join([delta.text for delta in update.deltas if type(delta) is Content])
        part = self._part(update.choice, update.is_first, text, update.token_ids, update.logprobs, update.finish_reason)
        if (
            part.text
            or part.finish_reason
            or part.logprobs
            or part.token_ids
            or part.prompt_token_ids
            or part.prompt_logprobs
        ):
            chunk: Completion = self.envelope(Completion, update.choice, [part])
            if part.finish_reason:
                chunk.engines = self.run.engines
            yield chunk

    def _part(
        self, choice: Choice, is_first: bool, text: str, ids: list[int], logprobs: list[Logprob], finish: str | None
    ) -> CompletionChoice:
        part = CompletionChoice(choice.index, text, None, finish)
        if self._completion.return_token_ids:
            part.token_ids = ids
            if is_first:
                part.prompt_token_ids = choice.prompt.token_ids
        if is_first and self._completion.prompt_logprobs is not None:
            part.prompt_logprobs = prompt_scores(self.names, choice, self._completion.prompt_logprobs)
        scored_ids, scores, offsets = ids, cast(list[Logprob | None], logprobs), list[int]()
        if is_first and self._completion.echo:
            echo, offsets = self._echo(choice)
            part.text, self._lengths[choice.index] = echo + text, len(echo)
            scored_ids, scores = choice.prompt.token_ids + ids, [None, *choice.prompt_logprobs, *logprobs]
        if self._scored and (scored_ids or finish):
            for token_id in ids:
                offsets.append(self._lengths[choice.index])
                self._lengths[choice.index] += len(self._readers[choice.index].feed(token_id))
            part.logprobs = completion_logprobs(self.names, scored_ids, scores, offsets, self._alternatives)
        return part

    def _echo(self, choice: Choice) -> tuple[str, list[int]]:
        """The prompt as it was sent, and where each of its tokens starts."""
        pieces = list(map(self._frontend.detokenizer(skip_special=False).feed, choice.prompt.token_ids))
        decoded, sent = "".join(pieces), self._prompts[choice.index // self._completion.n]
        text = sent if isinstance(sent, str) else decoded
        added = len(decoded) - len(text) if decoded.endswith(text) else 0  # a BOS, or SentencePiece's first space
        return text, [max(start - added, 0) for start in accumulate(map(len, pieces[:-1]), initial=0)]
