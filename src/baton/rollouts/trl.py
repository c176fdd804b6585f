"""Samples for TRL's `GRPOTrainer`, from engines that always have the trainer's present weights.

Pass `rollout_func=rollout_func(URL)` to the trainer. It needs no vLLM.
"""

import hashlib
import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from accelerate.utils import gather_object
from transformers import TrainerCallback

from baton.request.errors import BatonError, Conflict, NotFound, SetupError, Unavailable
from baton.rollouts import background
from baton.rollouts.engines import Engines
from baton.rollouts.retries import RESTART_SECONDS
from baton.rollouts.server_calls import ServerCalls
from baton.rollouts.together import gather_or_cancel

__all__ = ["rollout_func"]

log = logging.getLogger(__name__)
T = TypeVar("T")

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# Spelled out, so that the server's own defaults play no part.
_NEUTRAL = {"top_k": 0, "min_p": 0, "presence_penalty": 0, "frequency_penalty": 0}
_RETRY_SECONDS = 1


def rollout_func(
    url: str = "http://127.0.0.1:8000",
    *,
    key: str | None = None,
    model: str | None = None,
    adapter: str = "trl",
    **request: Any,
) -> Callable[[list[Any], Any], dict[str, list[Any]]]:
    """For `GRPOTrainer(rollout_func=...)`. `url`, `key` and `model` are as for `Engines`.

    A PEFT model's adapter is served under the name `adapter`; any other model replaces the served weights. `request`
    adds fields of /v1/completions, such as `stop` or `guided_regex`, to the trainer's sampling settings.
    """
    return _TrlRollouts(Engines(url, key, model=model), model, adapter, request)


class _TrlRollouts(TrainerCallback):
    """Every process of a distributed run makes the same calls, since gathering weights needs them all."""

    def __init__(self, engines: Engines, model: str | None, adapter: str, request: dict[str, Any]) -> None:
        self.engines = engines
        self._model, self._adapter, self._request = model, adapter, request
        self._trainer: Any = None
        self._sent: object = None  # the state of the weights that the engines have
        self._version = 0
        self._step, self._calls = -1, 0

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """TRL's sampler has repeated each prompt already, so each gets one completion."""
        if trainer is not self._trainer:
            self._attach(trainer)
        # TRL has no public way to tokenize as it trains. Before 1.21, this also returns the images' tensors.
        prompt_ids, images, *_ = trainer._tokenize_prompts(prompts)
        if images:
            raise SetupError("Baton serves text only, and these prompts have images")
        bodies = [self._body(ids, seed) for ids, seed in zip(prompt_ids, self._seeds(len(prompts)), strict=True)]
        choices = self._with_present_weights(lambda: background.run(self._complete(bodies)))
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [choice["token_ids"] for choice in choices],
            "logprobs": [choice["logprobs"]["token_logprobs"] for choice in choices],
        }

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """The last step's weights are served too. If they cannot be, the trainer must still get to save them."""
        try:
            self._send_weights()
        except BatonError as error:
            log.warning("the engines did not get the final weights: %s", error.message)

    def _attach(self, trainer: Any) -> None:
        if trainer.use_vllm or trainer.tools or trainer.environment_factories:
            raise SetupError("Baton's rollout_func takes no use_vllm, tools or environment_factory")
        if others := set(trainer.args.generation_kwargs or ()) - {*_SAMPLING, "max_new_tokens"}:
            raise SetupError(
                f"Baton cannot follow the generation_kwargs {sorted(others)}; give rollout_func its fields"
            )
        self._trainer, self._sent = trainer, None
        trainer.add_callback(self)

    @property
    def _is_peft(self) -> bool:
        return bool(getattr(self._trainer.accelerator.unwrap_model(self._trainer.model), "peft_config", None))

    def _seeds(self, count: int) -> list[int]:
        """The same in a run that resumes from a checkpoint."""
        trainer = self._trainer
        step = trainer.state.global_step
        self._step, self._calls = step, self._calls + 1 if step == self._step else 0
        name = f"{trainer.args.seed}:{step}:{self._calls}:{trainer.accelerator.process_index}"
        digests = (hashlib.blake2b(f"{name}:{index}".encode(), digest_size=8).digest() for index in range(count))
        return [int.from_bytes(digest) >> 1 for digest in digests]

    def _body(self, prompt_ids: list[int], seed: int) -> dict[str, Any]:
        settings = self._trainer.generation_kwargs
        stop_ids = settings["eos_token_id"]
        return {
            **_NEUTRAL,
            **{name: settings[name] for name in _SAMPLING if settings[name] is not None},
            "max_tokens": settings["max_new_tokens"] or -1,
            "stop_token_ids": stop_ids if isinstance(stop_ids, list) else [stop_ids],
            "processed_logprobs": True,
            **self._request,
            "model": self._adapter if self._is_peft else self._model,
            "prompt": prompt_ids,
            "seed": seed,
            "n": 1,
            "logprobs": 0,
            "return_token_ids": True,
        }

    def _with_present_weights(self, sample: Callable[[], list[Any]]) -> list[Any]:
        """A server that has restarted, or that someone else has updated, gets the weights again."""
        give_up_at, patient = None, self._sent is not None  # a server that never answered is a mistake, not a restart
        while True:
            try:
                self._send_weights()
                return self._together(sample)
            except (Unavailable, NotFound, Conflict) as error:
                if give_up_at is None and patient:
                    log.warning("%s; sending the weights again", error.message.rstrip("."))
                give_up_at = give_up_at or time.monotonic() + RESTART_SECONDS
                if not patient or any(gather_object([time.monotonic() > give_up_at])):
                    raise
                self._sent = None
                time.sleep(_RETRY_SECONDS)

    def _send_weights(self) -> None:
        trainer = self._trainer
        # Loading a checkpoint changes the weights without a step, and torch counts such writes.
        present = trainer.state.global_step, sum(weight._version for weight in trainer.model.parameters())
        if any(gather_object([present != self._sent])):
            state = trainer.accelerator.get_state_dict(trainer.model_wrapped)
            version = self._together(lambda: self._upload(state) if trainer.accelerator.is_main_process else 0)
            self._sent, self._version = present, max(gather_object([version]))

    def _upload(self, state: dict[str, Any]) -> int:
        if self._is_peft:
            model = self._trainer.accelerator.unwrap_model(self._trainer.model)
            if not self._version and (base := self.engines._served().weight_version):
                raise SetupError(
                    f"the server's model has been updated to version {base}, so it is not the adapter's base"
                )
            return self.engines.update_adapter(self._adapter, model, state_dict=state)
        # A step leaves most 16-bit weights as they are, and hardly any of 32 bits.
        return self.engines.update_weights(state, sparse=max(state.values(), key=lambda t: t.numel()).itemsize == 2)

    def _together(self, work: Callable[[], T]) -> T:
        """Raises in all processes if it does in one, so that none is left waiting for the others."""
        result, problem = None, None
        try:
            result = work()
        except BatonError as error:
            problem = error.to_problem()
        if problems := [each for each in gather_object([problem]) if each]:
            raise problems[0].to_error()
        return cast(T, result)

    async def _complete(self, bodies: list[dict[str, Any]]) -> list[Any]:
        async def complete(body: dict[str, Any]) -> Any:
            reply = await server.call("POST", "/v1/completions", json=body)
            if (versions := reply.get("weight_versions") or [reply["weight_version"]]) != [self._version]:
                raise Conflict(f"a sample came from the weight versions {versions}, not the trainer's {self._version}")
            return reply["choices"][0]

        async with ServerCalls(self.engines.url, self.engines._key) as server:
            return await gather_or_cancel(map(complete, bodies))
