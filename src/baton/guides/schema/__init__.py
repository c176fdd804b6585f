"""Translates a JSON Schema into a Lark grammar, in JSON or in a model's own notation for arguments.

`reading` turns the keywords into facts, `shapes` does their logic, and `values` writes the rules.
"""

from baton.guides.schema.values import to_lark

__all__ = ["to_lark"]
