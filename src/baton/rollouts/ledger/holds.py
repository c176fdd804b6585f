"""What a client holds. Each hold has a number, and ends when its owner's connection does."""

from dataclasses import dataclass

from baton.rollouts.ledger.changes import DealTerms, RowsLeased
from baton.rollouts.ledger.task import TaskProgress
from baton.rollouts.messages import Grant, Reserve, Restore


@dataclass
class HeldRoom:
    owner: bytes
    request: Reserve | Restore
    cells: list[list[int]]  # for each column


@dataclass
class HeldRows:
    """A lease. After the ledger's restart its owner is the client's name, until that client has connected again."""

    owner: bytes
    lease: RowsLeased
    task: TaskProgress
    terms: DealTerms | None
    rows: list[int]


@dataclass
class HeldPin:
    owner: bytes


@dataclass
class HeldGrant:
    owner: bytes
    unit: str
    grant: Grant


Holding = HeldRoom | HeldRows | HeldPin | HeldGrant
