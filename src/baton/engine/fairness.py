"""Who goes first when a step cannot hold everything.

Clients (API keys) share a step equally, and so do a client's calls, however many choices or prompts each has.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import zip_longest
from typing import TypeVar

from baton.engine.sequence import ClientCall, S, Sequence

T = TypeVar("T")


def take_turns(replies: Iterable[S]) -> Iterator[S]:
    """One of each client, and of each of its calls, before a second. Whoever has waited longest goes first."""
    calls = _grouped(sorted(replies, key=lambda sequence: sequence.served_at), lambda sequence: sequence.call)
    calls.sort(key=lambda sequences: max(sequence.served_at for sequence in sequences))
    clients = _grouped(calls, lambda sequences: sequences[0].call.client)
    clients.sort(key=lambda calls: max(sequence.served_at for sequence in calls[-1]))
    return _interleaved(list(_interleaved(calls)) for calls in clients)


def first_served(unread: dict[ClientCall, int], running: Iterable[Sequence]) -> list[ClientCall]:
    """The calls that share a step's prompt tokens, given how many each has left.

    Within a client's best priority they are its oldest, so that none starves, and its shortest, so that a short
    prompt never waits for a long one. When places are scarce, they go first to the client that holds the fewest.
    """
    chosen: dict[ClientCall, None] = {}
    for calls in _grouped(unread, lambda call: call.client):
        chosen[min(calls, key=lambda call: (call.priority, call.arrival))] = None
        chosen[min(calls, key=lambda call: (call.priority, unread[call], call.arrival))] = None
    held = Counter(sequence.client for sequence in running)
    return sorted(chosen, key=lambda call: (call.served_at, held[call.client]))


def first_to_yield(running: list[S]) -> S:
    """When room runs out: the youngest sequence of the call that has the most, of the client that has the most."""
    clients = Counter(sequence.client for sequence in running)
    return max(running, key=lambda sequence: (clients[sequence.client], sequence.call.running, sequence.arrival))


def displaced_by(newcomer: ClientCall, running: list[S]) -> S | None:
    """A call that has nothing running may take the place of a sequence whose call, or other client, has several."""
    if newcomer.running or not running:
        return None
    if several := [sequence for sequence in running if sequence.call.running > 1]:
        return first_to_yield(several)
    victim, clients = first_to_yield(running), Counter(sequence.client for sequence in running)
    return victim if clients[victim.client] > 1 and newcomer.client not in clients else None


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict[Hashable, list[T]](list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _interleaved(groups: Iterable[list[S]]) -> Iterator[S]:
    return (item for row in zip_longest(*groups) for item in row if item is not None)
