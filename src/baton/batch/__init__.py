"""Batch jobs: a file of requests in, a file of replies out, both in OpenAI's batch format."""

from baton.batch.job import Tally, run_job
from baton.batch.senders import Sender, in_process, over_http
from baton.batch.worklist import Worklist, open_worklist

__all__ = ["Sender", "Tally", "Worklist", "in_process", "open_worklist", "over_http", "run_job"]
