"""Checks and times Baton on a card, in stages. `make gpu-check` runs this.

    python -m benchmarks.gpu_check [STAGE ...] [--device cuda] [--out FOLDER]

Each stage is a process with a time limit. FOLDER/gpu-check.json is written again after every result, and
FOLDER/gpu-check.log has all other output. With `--device cpu` it is a rehearsal with tiny shapes.
Exits with 1 unless every stage passed.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.gpu_check.stages import STAGES, run_stages

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(STAGES)}; by default all")
parser.add_argument("--device", default="cuda")
parser.add_argument("--out", type=Path, default=Path("build/gpu-check"))
options = parser.parse_args()
if unknown := [name for name in options.stages if name not in STAGES]:
    parser.error(f"there is no stage {unknown[0]!r}; there are {', '.join(STAGES)}")
chosen = {name: STAGES[name] for name in options.stages or STAGES}
sys.exit(not run_stages(chosen, options.device, options.out))
