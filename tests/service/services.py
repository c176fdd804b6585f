"""Services for the tests. A request names a folder, where the service leaves marks and waits at gates."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import baton
from baton.service import InvalidRequest, mailbox


def mark(request, name):
    Path(request["folder"], name).touch()


def gate(request):
    mark(request, f"pid-{os.getpid()}")
    while not Path(request["folder"], "open").exists():
        time.sleep(0.005)


class Single(baton.Service):
    def setup(self, device):
        mailbox._PATIENCE = 0.2  # in place of 5 s
        self.device = device

    def predict(self, request):
        if isinstance(request, bytes):
            return {"bytes": list(request)}
        return getattr(self, request["do"])(request)

    def echo(self, request):
        return request["value"]

    def describe(self, request):
        return {"device": self.device, "pid": os.getpid(), "array": np.eye(2, dtype=int), "scalar": np.float32(0.5)}

    def count(self, request):
        yield from range(request["n"])

    def fail(self, request):
        raise ValueError("a secret")

    def refuse(self, request):
        raise InvalidRequest("`x` is wrong.", "x")

    def exit(self, request):
        raise SystemExit

    def unsendable(self, request):
        return object()

    def fail_midway(self, request):
        yield 1
        raise ValueError("a secret")

    def mark(self, request):
        mark(request, "ran")

    def wait(self, request):
        gate(request)
        return "through"

    def burst_then_wait(self, request):
        yield from range(100)
        gate(request)
        yield "through"

    def endless(self, request):
        try:
            for number in itertools.count():
                yield [number, "x" * request.get("size", 0)]
                time.sleep(request.get("pause", 0))
        finally:
            Path(request["folder"], "partial").write_text(str(number))
            Path(request["folder"], "partial").rename(Path(request["folder"], "closed"))


class Batched(baton.Service):
    max_batch_size = 4
    batch_timeout = 600  # so that only a full batch starts

    def decode_request(self, request):
        return {"n": int(request["n"]), "stream": request.get("stream")}

    def predict(self, batch):
        if any(request["n"] == 13 for request in batch):
            raise ValueError("unlucky")
        if batch[0]["stream"]:
            return self.count([request["n"] for request in batch])
        return [KeyError() if request["n"] < 0 else [request["n"], len(batch)] for request in batch]

    def count(self, lengths):
        for step in range(max(lengths)):
            yield [step if step < n else self.END if step == n else None for n in lengths]

    def encode_response(self, output):
        return {"out": output}


class Impatient(baton.Service):
    max_batch_size = 4
    batch_timeout = 0.01

    def predict(self, batch):
        return [len(batch)] * batch[0]


class Ticker(baton.Loop):
    """Streams how many requests are running, to each of them."""

    def setup(self, device):
        self.running = []

    def step(self):
        for request in self.get_requests(timeout=0.005):
            if request.data.get("crash"):
                raise ValueError("a crash")
            if "answer" in request.data:
                self.put_response(request, request.data["answer"])
            else:
                self.running.append(request)
        self.running = [request for request in self.running if not request.cancelled]
        for request in self.running:
            self.put_response(request, len(self.running), more=True)


class Threaded(baton.Loop):
    """Other threads answer while `step` waits for the next request."""

    def setup(self, device):
        self.pool = ThreadPoolExecutor(4)

    def step(self):
        for request in self.get_requests():
            self.pool.submit(self.count, request)

    def count(self, request):
        time.sleep(0.05)  # by then `step` is waiting again
        for number in range(request.data):
            self.put_response(request, number, more=True)
        self.finish(request)


class BrokenSetup(Single):
    def setup(self, device):
        raise OSError("no weights")


class NoPredict(baton.Service):
    pass
