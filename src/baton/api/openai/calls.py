"""What every dialect does with a call: find its front end, and report what it took."""

from baton.api.endpoint import Call, Spent
from baton.api.model_names import use_model
from baton.frontend import Frontend, Frontends, Run


async def frontend_for(frontends: Frontends, call: Call, model: str | None) -> Frontend:
    """Its requests carry the key's name and cache group."""
    name = await use_model(frontends.router, call, model)
    return await frontends.get(name, call.client, call.cache_group)


def record(call: Call, run: Run) -> None:
    """For the log, metrics and the key's limits. Call it before the headers go out, and at the end."""
    call.spent = Spent(
        run.model,
        prompt_tokens=run.prompt_tokens,
        cached_tokens=run.cached_tokens,
        tokens=run.completion_tokens,
        queue_seconds=run.times.queue_seconds,
        prompt_seconds=run.times.prompt_seconds,
        reply_seconds=run.times.reply_seconds,
    )
    if run.engines:
        call.headers["x-baton-engine"] = ", ".join(run.engines)
        call.log["engine"] = ",".join(run.engines)
    if reasons := {choice.finish_reason for choice in run.choices if choice.finish_reason}:
        call.log["finish"] = ",".join(sorted(reasons))
