"""Keeps a child from outliving its parent."""

import ctypes
import signal
import sys

_PR_SET_PDEATHSIG = 1


def signal_when_orphaned(ending: signal.Signals) -> None:
    """Only on Linux, which ties it to the thread that started this process."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ending)
