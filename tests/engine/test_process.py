"""The step loop behind its socket."""

import tempfile
import threading

import pytest

from baton.engine.config import EngineConfig
from baton.engine.process import run_engine
from baton.request.commands import Generate, GetStatus, Pause, Reply
from baton.request.events import Failed, Started, Tokens
from baton.wire import create_transport
from baton.workers import Context
from tests.engine.harness import prompt_of, request_of
from tests.support.models import tiny_llama
from tests.support.servers import wait_for


@pytest.fixture
def context():
    with tempfile.TemporaryDirectory() as folder:
        context = Context("engine", f"ipc://{folder}/engine")
        thread = threading.Thread(target=run_engine, args=(EngineConfig(model=tiny_llama(), threads=1), context))
        thread.start()
        yield context
        context.stop()
        thread.join()


def connect(context):
    return create_transport().connect(context.address, Reply, timeout=60)


def status_of(connection):
    connection.send([GetStatus("status")])
    return connection.receive(60)[-1].status


def hold_a_request(connection):
    """Long enough to be running still when the pause arrives."""
    connection.send([Generate(request_of(prompt_of(20), 4000, logprobs=20))])
    assert [type(event) for event in connection.receive(60)[:2]] == [Started, Tokens]
    connection.send([Pause("pause", finish_running=False)])
    while connection.receive(60)[-1].id != "pause":
        pass


def test_a_front_end_that_leaves_frees_its_pages(context):
    with connect(context) as watcher:
        with connect(context) as leaver:
            hold_a_request(leaver)
            assert status_of(watcher).running == 1
        wait_for(lambda: status_of(watcher).pages_in_use == 0)


def test_stopping_hands_live_requests_back(context):
    with connect(context) as connection:
        hold_a_request(connection)
        context.stop()
        (event,) = connection.receive(60)
    assert isinstance(event, Failed)
    assert event.problem.code == "draining"
