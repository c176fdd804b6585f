"""examples/counter.py for LitServe, started by service.py."""

import sys

import litserve


class Counter(litserve.LitAPI):
    def predict(self, request):
        yield from range(request["n"])

    def encode_response(self, outputs):
        for output in outputs:
            yield f"{output}\n"


if __name__ == "__main__":
    server = litserve.LitServer(Counter(stream=True), accelerator="cpu", fast_queue="--fast-queue" in sys.argv)
    server.run(host="127.0.0.1", port=int(sys.argv[1]), log_level="warning", generate_client_file=False)
