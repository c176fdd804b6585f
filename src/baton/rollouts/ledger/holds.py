"""What a client holds. Each hold has a number, and ends when its owner's connection does."""

from dataclasses import dataclass

from baton.rollouts.ledger.task import TaskProgress
from baton.rollouts.messages import Grant, Reserve, Restore, Take


@dataclass
class HeldRoom:
    owner: bytes
    request: Reserve | Restore
    cells: list[list[int]]  # for each column


@dataclass
class HeldRows:
    owner: bytes
    take: Take
    task: TaskProgress
    rows: list[int]


@dataclass
class HeldPin:
    owner: bytes


@dataclass
class HeldGrant:
    owner: bytes
    grant: Grant


Hold = HeldRoom | HeldRows | HeldPin | HeldGrant
