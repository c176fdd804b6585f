"""A sampler of your own.

baton rollouts serve --sampler examples/longest_first.py:longest_first
queue.take(..., sampler="longest_first")
"""

from itertools import islice


def longest_first(ready, count, ranks):
    """The longest groups among the oldest thousand."""
    groups = sorted(islice(ready, 1000), key=lambda group: -group.length)[: count * ranks]
    if len(groups) < count * ranks:
        return None  # wait for more
    return [groups[rank::ranks] for rank in range(ranks)]
