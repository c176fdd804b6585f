"""Continuous batching in a `Loop`: sequences join and leave the batch between steps, as a language model's do.

baton run examples/collatz.py:Collatz
curl -N localhost:8000/predict -d '{"start": 27}'
"""

import baton
from baton.service import InvalidRequest

SLOTS = 64


class Collatz(baton.Loop):
    def setup(self, device):
        self.numbers = {}  # where each running request has got to

    def step(self):
        for request in self.get_requests(SLOTS - len(self.numbers), timeout=0 if self.numbers else None):
            match request.data:
                case {"start": int(start)} if start > 0:
                    self.numbers[request] = start
                case _:
                    self.fail(request, InvalidRequest("`start` must be a whole number above 0.", "start"))

        for request, number in self.numbers.items():
            self.put_response(request, number, more=number != 1)

        self.numbers = {
            request: 3 * number + 1 if number % 2 else number // 2
            for request, number in self.numbers.items()
            if number != 1 and not request.cancelled
        }
