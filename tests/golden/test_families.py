"""The newer families' tokens and logprobs, pinned, and the same on every instruction set."""

import json
from pathlib import Path

import pytest

from baton.backends.cpu import _core
from tests.engine.conftest import start  # noqa: F401
from tests.golden.test_golden import digest
from tests.models.invented import write_invented
from tests.models.tiny import TINY, servable

PINNED = json.loads(Path(__file__).with_name("families.json").read_text())
WITH_KERNELS_OF_THEIR_OWN = ["qwen3_5_moe", "gemma4", "gpt_oss", "lfm2_moe"]
BEST, *OTHERS = _core.instruction_sets()
CASES = [(family, BEST) for family in TINY] + [(family, isa) for family in WITH_KERNELS_OF_THEIR_OWN for isa in OTHERS]


@pytest.mark.parametrize(("family", "isa"), CASES)
def test_the_bits_are_those_of_this_kernel_version(start, tmp_path, monkeypatch, family, isa):  # noqa: F811
    monkeypatch.setenv("BATON_ISA", isa)
    found = digest(start(model=str(write_invented(tmp_path / "model", servable(family))), context=400))
    assert (_core.KERNEL_VERSION, found) == (PINNED["kernel version"], PINNED["hashes"].get(family))
