import contextlib
import os
import select
import signal
import socket
import subprocess
import threading
import time

import psutil
import pytest

from tests.cli.foreign import DONE, Refuse, delta, event, foreign_server
from tests.support.models import tiny_llama
from tests.support.servers import BATON, is_gone, run_baton, wait_for


class Terminal:
    """`baton chat` on a pseudo-terminal, where Ctrl-C reaches the whole foreground group."""

    def __init__(self, *arguments):
        self._ours, theirs = os.openpty()
        self._unread = b""

        def attach():
            os.login_tty(theirs)
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job inherits it as ignored

        command = [*BATON, "chat", *map(str, arguments)]
        self.process = subprocess.Popen(command, preexec_fn=attach, env=os.environ | {"TERM": "dumb"})
        os.close(theirs)

    def type(self, keys, until="\n> "):
        """What was printed up to `until`."""

        def has_come():
            while until.encode() not in self._unread and select.select([self._ours], [], [], 0)[0]:
                self._unread += os.read(self._ours, 65536)
            return until.encode() in self._unread

        os.write(self._ours, keys.encode())
        wait_for(has_come, timeout=120, what=repr(until))
        printed, _, self._unread = self._unread.partition(until.encode())
        return printed.decode()

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


def test_history_ctrl_c_errors_and_a_full_context():
    hung_up = threading.Event()

    def script(body):
        said = body["messages"][-1]["content"]
        if said == "too long" or len(body["messages"]) > 6:
            raise Refuse(400, "context_length_exceeded")
        yield delta(reasoning_content="hm")
        yield delta(content=said.upper())
        try:
            while said == "go on":
                yield b": still here\n\n"
                time.sleep(0.01)
        except GeneratorExit:
            hung_up.set()
            raise
        yield from (delta("stop"), event({"choices": [], "usage": {"completion_tokens": 7}}), DONE)

    def last_sent():
        return [message["content"] for message in bodies[-1]["messages"]]

    with foreign_server(script) as (url, bodies), contextlib.closing(Terminal(url, "--system", "S")) as terminal:
        assert "foreign" in terminal.type("")
        printed = terminal.type("one\n")
        assert "hm" in printed and "ONE" in printed and "7 tokens," in printed and "tokens/s" in printed
        terminal.type("go on\n", until="GO ON")
        assert "stopped" in terminal.type("\x03") and hung_up.wait(60)
        assert "No: context_length_exceeded" in terminal.type("too long\n")
        terminal.type("three\n")
        assert last_sent() == ["S", "one", "ONE", "go on", "GO ON", "three"]
        assert "forgot the oldest turn" in terminal.type("four\n")
        assert last_sent() == ["S", "go on", "GO ON", "three", "THREE", "four"]
        for line in ("/undo\n", "/nonsense\n", "\n", "five\n"):
            terminal.type(line)
        assert last_sent() == ["S", "go on", "GO ON", "three", "THREE", "five"]
        for line in ("/clear\n", "six\n"):
            terminal.type(line)
        assert last_sent() == ["S", "six"]
        terminal.type("/exit\n", until="/exit")
        assert terminal.process.wait(60) == 0


def test_a_pipe_is_one_message_and_gets_the_reply_alone_without_terminal_commands():
    with foreign_server(lambda body: [delta(content="a\x1b]0;b\x07\x9b\r\n\tcafé"), DONE]) as (url, bodies):
        command = [*BATON, "chat", url.removeprefix("http://"), "--seed", "0"]
        done = subprocess.run(command, input=b"\xef\xbb\xbfone\n/two \xff\n", capture_output=True, timeout=120)
    assert (done.returncode, done.stdout.decode()) == (0, "a]0;b\n\tcafé\n")
    assert [(body["seed"], body["messages"]) for body in bodies] == [(0, [{"role": "user", "content": "one\n/two �"}])]


@pytest.mark.parametrize("ending", [signal.SIGHUP, signal.SIGKILL])
def test_a_models_server_outlives_ctrl_c_and_ends_with_the_chat(ending):
    with contextlib.closing(Terminal(tiny_llama(), "--max-tokens", 5, "--seed", 1)) as terminal:
        terminal.type("")
        family = psutil.Process(terminal.process.pid).children(recursive=True)
        # Python's readline sees a signal only while it waits for a key.
        wait_for(lambda: psutil.Process(terminal.process.pid).status() == psutil.STATUS_SLEEPING)
        assert "Ctrl-D" in terminal.type("\x03")
        assert "5 tokens," in terminal.type("Hello\n")
        terminal.process.send_signal(ending)
        assert len(family) >= 3 and wait_for(lambda: all(map(is_gone, family)))


def test_no_server_and_no_model_are_errors_that_say_so(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = run_baton("chat", f"http://127.0.0.1:{deaf.getsockname()[1]}")
    assert done.returncode == 1 and "connection refused. Start `baton serve MODEL`" in done.stderr
    done = run_baton("chat", tmp_path)
    assert done.returncode == 1 and "config.json" in done.stderr and "Traceback" not in done.stderr
