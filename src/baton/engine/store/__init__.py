"""An engine's own copies of the weights and adapters that it was sent while it ran."""
