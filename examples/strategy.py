"""A routing strategy of your own: only long prompts are computed on another engine than their reply.

baton serve HuggingFaceTB/SmolLM2-135M-Instruct --engines 2 --strategy examples/strategy.py:long_prompts_apart
"""

LONG = 200  # tokens


async def long_prompts_apart(request, pool):
    # Queueing, clean-up and failover are the router's. After a failover this runs again, with `request.output` filled.
    lease = None
    if len(request.prompt) + len(request.output) < LONG:
        engine = await pool.pick("decode", cost=lambda engine: -pool.cached(engine))
    else:
        helper, engine = await pool.pick("prefill", "decode")
        lease = await engine.prep_recv(request, end=-1)
        await helper.remote_send(request, to=lease)
        pool.release(helper)
    async for event in engine.start_generate(request, lease):
        yield event
