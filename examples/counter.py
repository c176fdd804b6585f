"""The smallest service. Run it, then read its stream:

baton run examples/counter.py:Counter
curl -N localhost:8000/predict -d '{"n": 5}'
"""

import baton


class Counter(baton.Service):
    def predict(self, request):
        yield from range(request["n"])
