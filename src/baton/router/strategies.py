"""The built-in strategies. They hold policy only: queueing, leases, clean-up and failover are the router's."""

from collections.abc import AsyncGenerator, Callable

from baton.request.events import Event
from baton.request.generation import Request
from baton.router.dispatch.pool import Pool
from baton.router.members.engine import Engine

Events = AsyncGenerator[Event, None]
Strategy = Callable[[Request, Pool], Events]

WORTH_COPYING = 64  # tokens; more than a chat template's opening, which every engine soon has anyway
WORTH_SPLITTING = 32  # tokens; on a CPU they hold running streams up for several steps, more than a hand-off costs
HOT_SPOT = 4  # an engine is hot when it has this many requests more than twice the idlest one's
DECODER_SHARE = 0.25  # of the tokens that the decoder lacks


async def least_conn(request: Request, pool: Pool) -> Events:
    engine = await pool.pick()
    async for event in engine.start_generate(request):
        yield event


async def round_robin(request: Request, pool: Pool) -> Events:
    engine = await pool.pick(cost=lambda engine: engine.last_picked)
    async for event in engine.start_generate(request):
        yield event


async def cache_aware(request: Request, pool: Pool) -> Events:
    """Follow the longest cached prefix. If its engine is hot, copy the prefix to an idler one."""
    idlest = min((engine.load for engine in pool.engines_for("any")), default=0)

    def cost(engine: Engine) -> tuple[bool, int]:
        # Matches count in quarters of the prompt: a chat template's few common tokens attract nobody.
        return engine.load >= 2 * idlest + HOT_SPOT, -(4 * pool.cached(engine) // max(1, len(request.prompt)))

    engine = await pool.pick(cost=cost)
    holder = max(pool.engines, key=pool.cached, default=engine)
    lease = None
    if holder.has_room and pool.cached(holder) - pool.cached(engine) >= WORTH_COPYING:
        await pool.pick(holder)
        lease = await engine.prep_recv(request, end=min(pool.cached(holder), len(request.prompt) - 1))
        await holder.remote_send(request, to=lease)
        pool.release(holder)
    async for event in engine.start_generate(request, lease):
        yield event


async def disaggregated(request: Request, pool: Pool) -> Events:
    """One engine computes the prompt and another generates, so that long prompts do not stall running streams."""
    prefill, decode = await pool.pick("prefill", "decode")
    lease = await decode.prep_recv(request, end=-1)
    await prefill.remote_send(request, to=lease)
    pool.release(prefill)
    async for event in decode.start_generate(request, lease):
        yield event


async def balanced(request: Request, pool: Pool) -> Events:
    """Like `disaggregated`, but the decoder computes the prompt's last part, and all of a short or cached one."""
    length = len(request.prompt) + len(request.output)

    def prefillers_part(decode: Engine) -> int:
        part = int((length - pool.cached(decode)) * (1 - DECODER_SHARE))
        return part if part >= WORTH_SPLITTING else 0

    lease = None
    if all(map(prefillers_part, pool.engines_for("decode"))):
        prefill, decode = await pool.pick("prefill", "decode")
        lease = await decode.prep_recv(request, end=pool.cached(decode) + prefillers_part(decode))
        await prefill.remote_send(request, to=lease)
        pool.release(prefill)
    else:
        decode = await pool.pick("decode", cost=prefillers_part)
    async for event in decode.start_generate(request, lease):
        yield event


BUILT_IN: dict[str, Strategy] = {
    "least-conn": least_conn,
    "round-robin": round_robin,
    "cache-aware": cache_aware,
    "disaggregated": disaggregated,
    "balanced": balanced,
}
SPLITTING = ("disaggregated", "balanced")  # these give engines roles, and move the KV of most prompts
