"""A trainer's tensors on their way to the engines: their names, what has changed, and the file that carries them."""
