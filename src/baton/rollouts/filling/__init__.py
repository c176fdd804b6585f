"""The parts of `fill`: prompt files, each prompt's settings, and the guard against mixing weights."""
