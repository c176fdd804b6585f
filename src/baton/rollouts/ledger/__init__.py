"""The ledger: which cells exist and where they lie, and which rows each task has had. It does no I/O."""

from baton.rollouts.ledger.capacity import Capacity
from baton.rollouts.ledger.durable import DurableLedger
from baton.rollouts.ledger.ledger import Ledger

__all__ = ["Capacity", "DurableLedger", "Ledger"]
