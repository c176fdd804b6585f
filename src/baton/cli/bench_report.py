"""From the timed streams of `baton bench` to its figures and its table."""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from baton.cli.client import TimedReply, printable

_ROWS = {
    "first_token_ms": "first token",
    "token_gap_ms": "token gap",
    "per_token_ms": "per token",
    "request_ms": "whole request",
}
_COLUMNS = ("mean", "p50", "p90", "p99", "max")


class Outcome(NamedTuple):
    replies: list[TimedReply]  # the complete ones
    errors: Counter[str]
    seconds: float


def summarize(outcome: Outcome) -> dict[str, Any]:
    """A failed request adds its time to the run, and nothing else."""
    replies, errors, seconds = outcome
    counted = all(reply.usage.completion_tokens is not None for reply in replies)
    prompts = [reply.usage.prompt_tokens for reply in replies if reply.usage.prompt_tokens is not None]
    prompt_tokens = sum(prompts) if len(prompts) == len(replies) else None
    tokens = sum(reply.tokens for reply in replies)
    return {
        "completed": len(replies),
        "failed": errors.total(),
        "errors": dict(errors.most_common()),
        "seconds": round(seconds, 4),
        "prompt_tokens": prompt_tokens,
        "output_tokens": tokens,
        "tokens_counted_from": "usage" if counted else "chunks",
        "requests_per_second": round(len(replies) / seconds, 3),
        "prompt_tokens_per_second": None if prompt_tokens is None else round(prompt_tokens / seconds, 2),
        "output_tokens_per_second": round(tokens / seconds, 2),
        "first_token_ms": _spread(reply.first_token_seconds for reply in replies),
        "token_gap_ms": _spread(later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals)),
        "per_token_ms": _spread(reply.seconds_per_token for reply in replies),
        "request_ms": _spread(reply.ended - reply.sent for reply in replies),
    }


def _spread(seconds: Iterable[float | None]) -> dict[str, float] | None:
    values = 1000 * np.array([value for value in seconds if value is not None])
    if not values.size:
        return None
    figures = [values.mean(), *np.percentile(values, [50, 90, 99, 100])]
    return {name: round(float(figure), 3) for name, figure in zip(_COLUMNS, figures, strict=True)}


def print_table(report: dict[str, Any]) -> None:
    load, completed = report["load"], report["completed"]
    pace = [f"{load['concurrency']} at once"] if load["concurrency"] else []
    pace += [f"{load['rate']:g} a second"] if load["rate"] else []
    lines = [
        f"{load['model']} at {report['url']}",
        f"{completed} of {load['requests']} requests completed in {report['seconds']:.2f} s, {', '.join(pace)}",
        "",
        f"{'':<14}{'total':>10}{'a second':>10}",
        f"{'requests':<14}{completed:>10,}{report['requests_per_second']:>10,.2f}",
    ]
    for kind in ("prompt", "output"):
        if (total := report[f"{kind}_tokens"]) is not None:
            lines.append(f"{kind + ' tokens':<14}{total:>10,}{report[f'{kind}_tokens_per_second']:>10,.1f}")
    if completed:
        lines += ["", f"{'milliseconds':<14}" + "".join(f"{name:>10}" for name in _COLUMNS)]
    for key, label in _ROWS.items():
        if report[key]:
            lines.append(f"{label:<14}" + "".join(f"{figure:>10,.1f}" for figure in report[key].values()))
    notes = [f"{count} failed: {message}" for message, count in report["errors"].items()][:10]
    if report["tokens_counted_from"] == "chunks":
        notes.append("The server sent no usage, so each chunk counts as one token.")
    elif report["output_tokens"] < completed * load["max_tokens"]:
        notes.append(f"Replies ended early: {report['output_tokens'] / completed:.1f} of {load['max_tokens']} tokens.")
    print(printable("\n".join([*lines, "", *notes]).rstrip()))
