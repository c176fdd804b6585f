"""Scheduler, page pool, prefix cache, step loop and KV hand-off. Engines see token ids and guides, never text."""
