import re
import subprocess
import sys
from pathlib import Path

from tests.support.models import write_tiny_llama

DEMO = Path(__file__).parents[2] / "examples" / "failover_demo.py"


def test_the_reply_survives_its_engine(tmp_path):
    model = write_tiny_llama(tmp_path / "deep", num_hidden_layers=48)  # slow enough to be killed in the middle
    done = subprocess.run([sys.executable, DEMO, model], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    calm, *_, moved = [line for line in done.stdout.splitlines() if line.startswith("[")]
    before, killed, after = re.split(r" \[kill -9 (engine-\d)\] ", moved)
    assert before and after and before + after == calm
    assert f"from {killed}, then engine-" in done.stdout and "The replies are equal" in done.stdout
