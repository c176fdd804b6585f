import logging
import math

import numpy as np
import pytest

from baton.checkpoints import progress
from baton.checkpoints.checkpoint import Checkpoint
from baton.checkpoints.footprint import describe_weights, require_memory
from baton.checkpoints.stored import Stored
from baton.request.errors import OutOfMemory

GB = 10**9


def four_billion_weights(kind, bits, block_type=""):
    shape = (100_000, 40_000)
    data = np.broadcast_to(np.uint8(0), int(math.prod(shape) * bits / 8))
    return Checkpoint("big", {}, {"up.weight": Stored(shape, kind, lambda: [data], block_type=block_type)}, dict)


@pytest.mark.parametrize(
    ("free", "advice"),
    [
        (5 * GB, r"5.00 GB is free. It would fit with --quantize int8 \(4.45 GB\) or --quantize int4 \(2.70 GB\) or"),
        (3 * GB, r"It would fit with --quantize int4 \(2.70 GB\) or its Q4_K_M file \(2.70 GB\)$"),
        (1 * GB, "A model of up to 1.2 billion parameters would fit"),
        (0, "No model would fit"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_with_what_would(free, advice):
    with pytest.raises(OutOfMemory, match=f"big needs 8.20 GB of memory, and .*{advice}"):
        require_memory(four_billion_weights("bfloat16", 16), "none", free)
    require_memory(four_billion_weights("bfloat16", 16), "int8", 5 * GB)


def test_a_widened_type_counts_at_its_width_in_memory():
    kept, widened = four_billion_weights("gguf Q4_K", 4.5, "Q4_K"), four_billion_weights("gguf Q2_K", 2.6, "Q2_K")
    require_memory(kept, "none", 3 * GB)
    with pytest.raises(OutOfMemory, match=r"needs 4\.45 GB.*with its Q4_K_M file"):
        require_memory(widened, "none", 3 * GB)
    assert describe_weights(kept, "int8") == "as stored"
    assert describe_weights(kept, "none", kept=["Q8_0"]) == "Q4_K widened to Q8_0"
    assert describe_weights(four_billion_weights("bfloat16", 16), "int8") == "quantized to int8"


def test_off_a_terminal_only_a_long_job_is_logged(caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    with progress.Progress(desc="quick", total=GB) as bar:
        bar.update(GB)
    assert not caplog.text
    monkeypatch.setattr(progress, "_LOG_SECONDS", 1e-9)
    with progress.Progress(desc="slow", total=2 * GB) as bar:
        while not caplog.text:
            bar.update(1)
    assert "slow: " in caplog.text and "of 2.00GB" in caplog.text
