"""What a client holds. Each hold has a number, and ends when its owner's connection does."""

from dataclasses import dataclass

from baton.rollouts.ledger.task import Task
from baton.rollouts.messages import Grant, Reserve, Restore, Take


@dataclass
class Reservation:
    owner: bytes
    request: Reserve | Restore
    cells: list[list[int]]  # for each column


@dataclass
class Lease:
    owner: bytes
    take: Take
    task: Task
    rows: list[int]


@dataclass
class Pin:
    owner: bytes


@dataclass
class Granted:
    owner: bytes
    grant: Grant


Hold = Reservation | Lease | Pin | Granted
