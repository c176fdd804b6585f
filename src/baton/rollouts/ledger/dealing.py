"""From a take's ready rows to one hand of rows for each rank, or None if there are too few."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

from baton.request.errors import InvalidRequest
from baton.rollouts.ledger.partition import Partition
from baton.rollouts.messages import Take
from baton.rollouts.samplers import Group, Sampler, sequential


def deal(partition: Partition, take: Take, sampler: Sampler) -> list[list[int]] | None:
    """The sampler may be a user's, so its answer is checked."""
    if sampler is sequential and take.group == take.ranks == 1:  # the usual case, without an object for each row
        rows = list(islice(partition.ready_rows(take), take.size))
        return [rows] if len(rows) >= (take.min_size or take.size) else None
    ready = partial(partition.ready_groups, take)
    count = take.size // take.group
    if take.min_size is not None:
        count = sum(1 for _ in islice(ready(), count * take.ranks)) // take.ranks
        if count * take.group < take.min_size:
            return None
    offered: set[Group] = set()

    def offer() -> Iterator[Group]:
        for group in ready():
            offered.add(group)
            yield group

    try:
        hands = sampler(offer(), count, take.ranks)
        if hands is None:
            return None
        chosen = [group for hand in hands for group in hand]
        sound = len(hands) == take.ranks and all(hands) and len(offered.intersection(chosen)) == len(chosen)
    except Exception as error:
        raise InvalidRequest(f"the sampler {take.sampler!r} failed: {error!r}", "sampler") from error
    if not sound:
        rule = f"must return {take.ranks} non-empty lists of the groups that it was offered, each group once"
        raise InvalidRequest(f"the sampler {take.sampler!r} {rule}", "sampler")
    return [[row for group in hand for row in group.rows] for hand in hands]
