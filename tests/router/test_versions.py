"""A fleet has one version of its weights and adapters, and keeps its pauses and drains, whatever restarts."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
from safetensors.numpy import save

from tests.router.fleets import AUTH, COMPLETIONS, ENV, Fleet, name_of, serving
from tests.support.lora_files import lora_upload, write_lora
from tests.support.models import tiny_llama_arrays, write_tiny_llama
from tests.support.patches import sparse_patch, trained
from tests.support.servers import Server, running

BYTES = AUTH | {"content-type": "application/octet-stream"}
BODY = {"prompt": list(range(10, 90)), "max_tokens": 4, "seed": 1, "logprobs": 1}
_seeds = itertools.count(100)


@dataclass
class Restartable(Fleet):
    """`baton route` over two servers."""

    stack: contextlib.ExitStack = None

    def start_router(self) -> None:
        urls = [word for server in self.servers.values() for word in ("--engine", server.url)]
        self.front = self.stack.enter_context(running("route", *urls, env=ENV, ready=answers))

    def start_server(self, name: str) -> None:
        self.servers[name] = self.stack.enter_context(serving(port=self.servers[name].port, ready=None))

    def upload(self, data: bytes, route: str = "weights") -> dict:
        status, reply = self.front.call(f"/control/{route}", data, BYTES)
        assert status == 200, reply
        return reply

    def on_every_engine(self, **fields: object) -> list[tuple]:
        self.wait_until_current()
        return [answer(server, **fields) for server in self.servers.values()]

    def wait_until_current(self) -> None:
        self.front.wait_until(lambda: all(e["state"] == "up" and not e["trouble"] for e in self.engines().values()))


def answers(server: Server) -> bool:
    with contextlib.suppress(OSError):
        return server.call("/fleet")[0] == 200
    return False


def answer(server: Server, **fields: object) -> tuple:
    status, reply = server.call(COMPLETIONS, BODY | {"model": server.call("/v1/models")[1]["data"][0]["id"]} | fields)
    assert status == 200, reply
    return reply["weight_version"], reply["system_fingerprint"], reply["choices"]


def end(server: Server) -> None:
    os.killpg(server.process.pid, signal.SIGKILL)
    server.process.wait()
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", server.port)):
            return


def restart_engine(server: Server, without_files: bool = False) -> None:
    """Returns once the new process runs. It has not loaded its model by then."""
    engine = server.workers()["engine-0"]
    engine.suspend()  # or it would put its files back
    if without_files:
        remove_private_folder(server)
    engine.kill()
    server.wait_until(lambda: server.workers().get("engine-0", engine) != engine)


def remove_private_folder(server: Server) -> None:
    for folder in server.log_path.parent.glob("baton-*"):
        shutil.rmtree(folder, ignore_errors=True)


def new_weights() -> dict:
    return tiny_llama_arrays(next(_seeds))


@pytest.fixture(scope="module")
def started():
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serving(ready=None)) for _ in range(2)]
        fleet = Restartable(None, {name_of(server): server for server in servers}, stack)
        fleet.start_router()
        yield fleet


@pytest.fixture
def fleet(started):
    started.wait_until_current()
    return started


def test_a_restarted_server_serves_nothing_until_it_has_copied_the_weights(fleet):
    version = fleet.upload(save(new_weights()))["weight_version"]
    right, name = answer(fleet.front), next(iter(fleet.servers))
    assert right[0] == version
    end(fleet.servers[name])
    fleet.start_server(name)

    def has_served_again() -> bool:
        assert answer(fleet.front) == answer(fleet.front) == right
        status = fleet.engines()[name]["status"]
        return status and status["generated_tokens"] and "caught up" in fleet.front.log

    fleet.front.wait_until(has_served_again)
    assert f"{name} has weight version 0, and the fleet {version}" in fleet.front.log


def test_an_engine_that_dies_in_an_update_catches_up_and_the_others_switch(fleet):
    data, victim = save(new_weights()), next(iter(fleet.servers.values()))
    before, engine = answer(fleet.front), victim.workers()["engine-0"]
    head = f"POST /control/weights HTTP/1.1\r\nhost: test\r\ncontent-length: {len(data)}\r\n"
    with socket.create_connection(("127.0.0.1", fleet.front.port)) as trainer:
        trainer.sendall((head + "".join(f"{k}: {v}\r\n" for k, v in BYTES.items()) + "\r\n").encode() + data[:-1])
        fleet.front.wait_until(lambda: fleet.front.call("/control/weights", {"path": "/"}, AUTH)[0] == 409)
        engine.kill()
        trainer.sendall(data[-1:])
        assert trainer.recv(100).startswith(b"HTTP/1.1 200")
    after = answer(fleet.front)
    assert after[0] == before[0] + 1 and fleet.on_every_engine() == [after, after]


def test_a_sparse_update_equals_a_full_one_and_a_wrong_one_changes_nothing(fleet):
    old = new_weights()
    new = trained(old, 1)
    full = fleet.upload(save(new), "weights?version=50")
    right = answer(fleet.front)
    fleet.upload(save(old), "weights?version=49")
    listed = fleet.front.call("/control/weights", headers=AUTH)[1]
    assert listed["weight_version"] == 49
    assert listed["tensors"] == {name: {"dtype": "BF16", "shape": list(array.shape)} for name, array in old.items()}

    status, refusal = fleet.front.call("/control/weights", save(*sparse_patch(new, trained(new, 2))), BYTES)
    assert (status, "hash" in refusal["error"]["message"], answer(fleet.front)[0]) == (409, True, 49)
    assert fleet.upload(save(*sparse_patch(old, new))) == full
    assert fleet.on_every_engine() == [right, right]


def test_adapters_reach_every_engine_and_outlive_restarts(fleet, tmp_path):
    load = {"lora_name": "poet", "lora_path": write_lora(tmp_path / "poet", 1)}
    assert fleet.front.call("/v1/load_lora_adapter", load)[0] == 401
    assert [fleet.front.call("/v1/load_lora_adapter", load, AUTH)[0] for _ in range(2)] == [200, 400]
    shutil.rmtree(tmp_path / "poet")
    poem = answer(fleet.front, model="poet")
    assert poem[2] != answer(fleet.front)[2]
    assert [fleet.upload(lora_upload(seed), "adapter?name=policy")["weight_version"] for seed in (2, 1)] == [1, 2]
    assert answer(fleet.front, model="policy")[::2] == (2, poem[2])

    fleet.control("strategy", strategy="disaggregated")
    received = fleet.total("kv_received_tokens")
    reply = fleet.front.call(COMPLETIONS, BODY | {"model": "poet", "cache_salt": "fresh"})[1]
    assert reply["choices"] == poem[2]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == fleet.total("kv_received_tokens") - received > 0
    fleet.control("strategy", strategy="least-conn")

    first, second = fleet.servers
    restart_engine(fleet.servers[first])
    end(fleet.servers[second])
    assert answer(fleet.front, model="poet") == poem
    assert fleet.front.call("/v1/unload_lora_adapter", {"lora_name": "poet"}, AUTH)[0] == 200
    fleet.start_server(second)
    assert [reply[::2] for reply in fleet.on_every_engine(model="policy")] == [(2, poem[2])] * 2
    for server in (fleet.front, *fleet.servers.values()):
        assert server.call(COMPLETIONS, BODY | {"model": "poet"})[0] == 404
    assert [fleet.front.call("/v1/unload_lora_adapter", {"lora_name": "policy"}, AUTH)[0] for _ in "12"] == [200, 404]


def test_a_refused_adapter_is_named_and_not_served(fleet, tmp_path):
    model = fleet.front.call("/v1/models")[1]["data"][0]["id"]
    for name, path, cause in [
        ("a", str(tmp_path), "adapter_config.json"),
        ("a", write_lora(tmp_path / "other", 1, peft_type="IA3"), "IA3"),
        (model, write_lora(tmp_path / "good", 1), "name of a model"),
    ]:
        status, reply = fleet.front.call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path}, AUTH)
        assert (status, cause in reply["error"]["message"]) == (400, True), reply
    assert [card["id"] for card in fleet.front.call("/v1/models")[1]["data"]] == [model]


def test_a_drain_and_a_pause_outlive_restarts(fleet):
    drained, paused = fleet.servers
    fleet.control("drain", engine=drained)
    fleet.control("pause", engine=paused)
    end(fleet.servers[drained])
    fleet.start_server(drained)
    restart_engine(fleet.servers[paused], without_files=True)
    with ThreadPoolExecutor(1) as threads:
        held = threads.submit(answer, fleet.front)
        fleet.front.wait_until(lambda: fleet.engines()[drained]["state"] == "draining")
        inside = Fleet(fleet.servers[paused])
        inside.front.wait_until(lambda: (inside.engines()["engine-0"]["status"] or {}).get("state") == "paused")
        assert not held.done()

        # Both have lost their weights too, and nobody has a copy. A new update puts that right.
        with pytest.raises(AssertionError, match="no copy is within reach"):
            held.result()
    fleet.upload(save(new_weights()))
    assert [e["state"] for e in fleet.engines().values()] == ["draining", "paused"]
    fleet.control("resume")


def test_without_a_copy_all_say_why_and_the_trainers_folder_is_the_last_resort(fleet, tmp_path):
    seed = next(_seeds)
    version = fleet.control("weights", path=write_tiny_llama(tmp_path / "step", seed))["weight_version"]
    right = answer(fleet.front)
    write_tiny_llama(tmp_path / "step", seed + 1000)
    for name, server in fleet.servers.items():
        end(server)
        fleet.start_server(name)
    fleet.front.wait_until(lambda: all("holds other weights" in e["trouble"] for e in fleet.engines().values()))
    assert {engine["state"] for engine in fleet.engines().values()} == {"behind"}
    assert (fleet.front.metric("baton_engine_behind"), fleet.front.metric("baton_weight_version")) == (2, version)
    assert "no copy is within reach" in fleet.front.log and not fleet.front.healthy()
    for server in (fleet.front, *fleet.servers.values()):
        status, reply = server.call(COMPLETIONS, BODY)
        assert (status, f"and the fleet {version}" in reply["error"]["message"]) == (503, True)

    # A new router learns from the engines what they lack.
    write_tiny_llama(tmp_path / "step", seed)
    end(fleet.front)
    fleet.start_router()
    assert fleet.on_every_engine() == [right, right]


def test_a_lone_server_keeps_everything_when_its_folder_is_removed(tmp_path):
    with serving() as server:
        assert server.call("/control/weights", save(new_weights()), BYTES)[0] == 200
        assert server.call("/control/adapter?name=policy", lora_upload(1), BYTES)[0] == 200
        right = [answer(server), answer(server, model="policy")]
        remove_private_folder(server)
        server.wait_until(lambda: list(server.log_path.parent.glob("baton-*/*.weights/current.json")))
        restart_engine(server)
        assert [answer(server), answer(server, model="policy")] == right

        remove_private_folder(server)
        worker = server.workers()["api-0"]
        server.wait_until(lambda: list(server.log_path.parent.glob("baton-*/plan.json")))
        worker.kill()
        worker.wait()
        assert [answer(server), answer(server, model="policy")] == right
