"""Answer a worklist's rows, and write each as it finishes."""

from dataclasses import dataclass

import msgspec

from baton.batch.rows import ReplyLine, Row, RowError, RowResponse
from baton.batch.senders import Sender
from baton.batch.worklist import Worklist
from baton.frontend.run import all_or_none
from baton.llm.progress import showing_progress
from baton.request.errors import InvalidRequest


@dataclass
class Tally:
    written: int = 0
    failed: int = 0  # of those


async def run_job(worklist: Worklist, sender: Sender, concurrency: int) -> Tally:
    tally, rows = Tally(), worklist.pending()

    async def work() -> None:
        for row in rows:
            reply = _refusal(row) if row.fault else _reply(row, await sender(row))
            worklist.write(reply)
            tally.written += 1
            tally.failed += reply.error is not None
            advance()

    with showing_progress("rows", worklist.total, worklist.done) as advance:
        await all_or_none([work() for _ in range(min(concurrency, worklist.total - worklist.done))])
    return tally


def _refusal(row: Row) -> ReplyLine:
    return ReplyLine(row.id, row.custom_id, None, RowError(InvalidRequest.code, row.fault))


def _reply(row: Row, response: RowResponse) -> ReplyLine:
    """OpenAI leaves a refusal in `response` alone. Here it is in `error` too, so one field tells all failures."""
    if response.status_code == 200:
        return ReplyLine(row.id, row.custom_id, response)
    match msgspec.json.decode(response.body) if isinstance(response.body, msgspec.Raw) else response.body:
        case {"error": {"message": str(message)} as detail}:
            code = detail.get("code") or detail.get("type")
        case _:
            code, message = None, f"The server answered with status {response.status_code}."
    error = RowError(str(code or response.status_code), f"Line {row.line}: {message}")
    return ReplyLine(row.id, row.custom_id, response, error)
