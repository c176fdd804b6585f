"""Run real clients against Baton, in a network namespace that has only loopback. Linux only.

    pip install openai-agents 'pydantic-ai-slim[openai,anthropic]' langchain-openai llm-comply
    npm install --global @openai/codex @anthropic-ai/claude-code
    python -m benchmarks.clients [PART_OF_A_NAME ...]

The libraries talk to real models. The coding agents talk to a scripted engine, because their prompts are too long and
too hard for a small model.
"""

import os
import subprocess
import sys
import traceback

from baton.checkpoints import open_checkpoint
from benchmarks.clients import coding_agents, libraries

_NO_TELEMETRY = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "HF_HUB_OFFLINE": "1"}


def main() -> int:
    wanted = sys.argv[1:] or [""]
    if "CLIENTS_ISOLATED" not in os.environ:
        for model in libraries.MODELS:  # nothing can be downloaded from inside
            open_checkpoint(model)
        inside = ["sh", "-ec", 'ip link set lo up; exec "$@"', "-", sys.executable, "-m", "benchmarks.clients", *wanted]
        env = os.environ | _NO_TELEMETRY | {"CLIENTS_ISOLATED": "1"}
        return subprocess.call(["unshare", "--map-root-user", "--net", *inside], env=env)
    failures = 0
    for module in (coding_agents, libraries):
        cases = {name[5:]: case for name, case in vars(module).items() if name.startswith("case_")}
        if chosen := {name: case for name, case in cases.items() if any(part in name for part in wanted)}:
            with module.server() as server:
                for name, case in chosen.items():
                    try:
                        print(f"ok   {name}: {case(server)}", flush=True)
                    except Exception:
                        failures += 1
                        print(f"FAIL {name}\n{traceback.format_exc(limit=-2, chain=False)}", flush=True)
    return failures


sys.exit(main())
