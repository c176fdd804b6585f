"""A model in this process."""

from baton.llm.llm import LLM, Reply

__all__ = ["LLM", "Reply"]
