"""Kill engines, servers, the router and the queue's processes during weight updates and fills, on a tiny model.

    python -m benchmarks.rollouts_chaos --blows 200 --seed 1

It fails if a row is lost or doubled, or if a row's logprobs differ from a rescoring under its stated version.
"""

import argparse
import logging
import time

from tests.rollouts.chaos import run_chaos

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--blows", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.ERROR)
    start = time.monotonic()
    counts = run_chaos(arguments.blows, arguments.seed)
    print(", ".join(f"{count} {name}" for name, count in counts.items()), f"in {time.monotonic() - start:.0f} s")
    print("No row was lost or doubled, and every row's logprobs equal its rescoring.")
