import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from baton.request.errors import SetupError
from baton.workers import Supervisor, Worker, supervisor
from tests.support.servers import wait_for

JOBS = "tests.workers.jobs"


@pytest.fixture
def exits():
    return []


@pytest.fixture
def boss(exits):
    with Supervisor(on_exit=lambda name, reason: exits.append(reason)) as boss:
        yield boss


def poll_until(boss, condition):
    return wait_for(lambda: boss.poll(0.02) or condition())


def test_workers_get_their_config_and_stop_when_asked(boss, exits, tmp_path):
    addresses = boss.start([Worker(name, f"{JOBS}:idle", str(tmp_path / name)) for name in "ab"])
    infos = boss.wait_ready()
    assert addresses == {name: f"ipc://{boss.folder}/{name}" for name in "ab"}
    assert boss.folder.stat().st_mode & 0o777 == 0o700
    assert (infos["a"]["config"], infos["a"]["sharers"]) == (str(tmp_path / "a"), 2)
    boss.stop(["a"], timeout=60)
    assert [psutil.pid_exists(info["pid"]) for info in infos.values()] == [False, True]
    assert ([path.name for path in tmp_path.iterdir()], exits) == (["a"], [])


def test_a_killed_commands_folder_is_removed_by_the_next(boss):
    program = "import os, baton.workers as w; print(w.Supervisor().folder, flush=True); os.kill(os.getpid(), 9)"
    abandoned = Path(subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.strip())
    Supervisor().close()
    assert abandoned.name.startswith("baton-") and not abandoned.exists()
    assert boss.folder.exists()


def test_a_failed_start_is_its_one_line(boss, capfd):
    boss.start([Worker("a", f"{JOBS}:refuse")])
    with pytest.raises(SetupError, match=r"^no such model$"):
        boss.wait_ready()
    assert capfd.readouterr().err == ""


def test_restarts_back_off(boss, exits, caplog):
    boss.start([Worker("a", f"{JOBS}:crash_after_first_life")])
    poll_until(boss, lambda: len(exits) == 3)
    assert exits == ["a exited with status 3"] * 3
    assert re.findall(r"restarting it in (\S+) s", caplog.text) == ["0.1", "0.2", "0.4"]


def test_a_worker_can_be_left_dead(boss, exits):
    boss.start([Worker("a", f"{JOBS}:idle", restart=False)])
    os.kill(boss.wait_ready()["a"]["pid"], signal.SIGKILL)
    poll_until(boss, lambda: exits)
    for _ in range(2):
        boss.poll()
    assert not [child for child in psutil.Process().children() if child.cmdline()[-3:-2] == ["a"]]


def test_a_loop_that_stands_still_is_killed(boss, exits):
    boss.start([Worker("a", f"{JOBS}:hang", stall_timeout=0.3)])
    assert poll_until(boss, lambda: exits) == ["a made no progress for 0.3 s"]


def test_a_stopped_process_is_replaced_even_without_a_stall_timeout(boss, exits, monkeypatch):
    boss.start([Worker("a", f"{JOBS}:idle", stall_timeout=None)])
    os.kill(boss.wait_ready()["a"]["pid"], signal.SIGSTOP)
    with monkeypatch.context() as patch:
        patch.setattr(supervisor, "_SILENCE_LIMIT", 0.5)
        assert poll_until(boss, lambda: exits) == ["a was frozen for 0.5 s"]
    poll_until(boss, lambda: boss.wait_ready()["a"]["restarts"] == 1)


def test_a_worker_that_will_not_stop_is_killed(boss):
    boss.start([Worker("a", f"{JOBS}:hang")])
    pid = boss.wait_ready()["a"]
    boss.stop(timeout=0.1)
    assert not psutil.pid_exists(pid)
