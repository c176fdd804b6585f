"""A device with a queue, at its least convenient: a step runs only when someone waits for it."""

from collections import deque

from baton.backends.base import Executor
from baton.backends.cpu import CpuBackend
from baton.backends.step import UNREAD


class LateBackend(CpuBackend):
    def executor(self, network, cache, tokens):
        return LateExecutor(super().executor(network, cache, tokens))


class LateExecutor(Executor):
    queues = True

    def __init__(self, inner):
        self.inner, self.queue, self.drawn = inner, deque(), {}

    def launch(self, step, progress=None):
        assert all(each.served for each in self.queue)
        self.queue.append(LateStep(self, step))
        return self.queue[-1]

    def run(self, step, progress=None):
        launched = self.launch(step)
        launched.serve()
        return launched.wait()[0]

    def add_adapter(self, name, adapter):
        self.run_until(None)  # on a device, a launch holds the adapter that it was given
        self.inner.add_adapter(name, adapter)

    def remove_adapter(self, name):
        self.run_until(None)
        self.inner.remove_adapter(name)

    def run_until(self, last):
        while self.queue and (last is None or last in self.queue):
            launched = self.queue.popleft()
            assert launched.served
            spans = launched.step.spans
            for span in spans:
                if span.tokens == [UNREAD]:
                    span.tokens = [max(self.drawn[span.sequence], 0)]
            launched.outcomes = self.inner.run(launched.step)
            if spans:
                served = zip(spans, launched.outcomes, strict=True)
                self.drawn = {span.sequence: outcome[-1][0] for span, outcome in served if span.draws}


class LateStep:
    def __init__(self, executor, step):
        self.executor, self.step, self.served = executor, step, False

    def serve(self):
        self.served = True

    def wait(self):
        self.executor.run_until(self)
        return self.outcomes, 0.002
