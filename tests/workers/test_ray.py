import psutil

from tests.support.models import tiny_llama
from tests.support.ray_cluster import run_beside_ray
from tests.support.servers import is_gone, run_baton, running, wait_for

BODY = {"prompt": [5, 6, 7], "max_tokens": 400, "seed": 1, "ignore_eos": True}


def test_engines_are_spread_restarted_and_removed():
    run_beside_ray("tests.workers.test_ray:serve_on", tiny_llama())


def serve_on(address, model):
    import ray

    def actors():
        return [actor for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"]

    with running("serve", model, "--ray", address, "--engines", 2, "--strategy", "round-robin") as server:
        server.wait_until(lambda: "is ready" in server.log)
        ray.init(address)
        [group] = ray.util.placement_group_table().values()
        assert group["strategy"] == "SPREAD"
        assert len({actor["Address"]["NodeID"] for actor in actors()}) == 2
        assert list(server.workers()) == ["api-0"]
        [text] = {server.call("/v1/completions", BODY)[1]["choices"][0]["text"] for _ in range(2)}

        psutil.Process(actors()[0]["Pid"]).kill()
        server.wait_until(lambda: "is back (on Ray)" in server.log)
        assert server.call("/v1/completions", BODY)[1]["choices"][0]["text"] == text

        engines = [psutil.Process(actor["Pid"]) for actor in actors()]
        assert len(engines) == 2
        server.process.kill()
        wait_for(lambda: all(map(is_gone, engines)))

    result = run_baton("serve", "/no/such/model", "--ray", address, "--port", 0)
    assert result.returncode == 1
    assert "/no/such/model" in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
