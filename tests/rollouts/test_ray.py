import numpy as np
import psutil

from baton.rollouts import connect
from tests.rollouts.support import address, queue_server
from tests.support.ray_cluster import run_beside_ray
from tests.support.servers import is_gone, wait_for


def test_units_are_actors_spread_over_the_nodes():
    run_beside_ray("tests.rollouts.test_ray:serve_on")


def serve_on(cluster):
    import ray

    def actors():
        return [actor for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"]

    data = np.arange(4 << 18).reshape(4, -1)
    with queue_server("--units", 2, "--ray", cluster) as server, connect(address(server)) as queue:
        ray.init(cluster)
        [group] = ray.util.placement_group_table().values()
        assert group["strategy"] == "SPREAD" and len({actor["Address"]["NodeID"] for actor in actors()}) == 2
        assert list(server.workers()) == ["ledger"]
        queue.put("p", {"x": data})
        assert list(queue.status()["units"].values()) == [data.nbytes // 2] * 2
        with queue.take("p", "t", ["x"], 4) as batch:
            np.testing.assert_array_equal(batch["x"], data)

        units = [psutil.Process(actor["Pid"]) for actor in actors()]
        units[0].kill()
        assert wait_for(lambda: queue.status()["partitions"]["p"]["lost"]) in ([0, 1], [2, 3])
        wait_for(lambda: len(queue.status()["units"]) == 2, what="a new unit")
        server.process.terminate()
        assert server.process.wait(60) == 0
        wait_for(lambda: is_gone(units[1]))
