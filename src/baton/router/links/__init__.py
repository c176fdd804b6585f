"""The ways to an engine: over a socket within one command, or over HTTP."""
