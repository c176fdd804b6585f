"""A request's way to its engines: the queue, the strategy's view, and failover."""
