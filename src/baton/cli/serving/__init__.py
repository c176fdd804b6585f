"""The parts of `baton serve`. Its own process keeps the models and the keys; API workers ask it over a socket."""
