"""Two engines on hosts of their own, found by DNS, and a cable pulled in mid-stream. Run by test_partition.py:

unshare --map-root-user --net --mount python -m tests.router.partition [HEALTH_TIMEOUT]
"""

import contextlib
import itertools
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from tests.router.fleets import ENV, Fleet, chat, serving, stream
from tests.support import servers

PORT = 8000
HOSTS = {"a": "10.77.0.2", "b": "10.77.0.3"}
PREFILLER, DECODER = (f"{address}:{PORT}" for address in HOSTS.values())


def shell(*lines: str) -> None:
    subprocess.run(["sh", "-ec", "\n".join(lines)], check=True)


def build_network() -> None:
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == [], "run it under unshare"
    shell("mount -t tmpfs none /run", "touch /run/hosts", "mount --bind /run/hosts /etc/hosts", "ip link set lo up")
    shell("ip link add switch address 02:00:00:00:00:01 type bridge")  # or it borrows a cable's, and changes with it
    shell("ip addr add 10.77.0.1/24 dev switch", "ip link set switch up")
    for host, address in HOSTS.items():
        shell(
            f"ip netns add {host}",
            f"ip link add cable-{host} type veth peer name eth0 netns {host}",
            f"ip link set cable-{host} master switch up",
            f"ip -n {host} addr add {address}/24 dev eth0",
            f"ip -n {host} link set eth0 up",
            f"ip -n {host} link set lo up",
        )


def publish(*hosts: str) -> None:
    Path("/run/hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{HOSTS[host]} engines.test\n" for host in hosts))


def main(*flags: str) -> None:
    build_network()
    publish("a")
    with contextlib.ExitStack() as stack:
        for host, address in HOSTS.items():
            with mock.patch.object(servers, "BATON", ["ip", "netns", "exec", host, *servers.BATON]):
                stack.enter_context(serving("--host", address, "--advertise-host", address, port=PORT, ready=None))
        route = ["route", "--engine", f"engines.test:{PORT}", "--strategy", "disaggregated", *flags]
        fleet = Fleet(stack.enter_context(servers.running(*route, env=ENV)))
        body = chat("penalised", "partition", words=200, max_tokens=2000)
        right = stream(fleet.front, body)
        assert right.engines == [PREFILLER]

        publish("a", "b")
        fleet.front.wait_until(lambda: len(fleet.engines()) == 2)
        fleet.wait_until_idle()
        arrivals = []

        def pull_the_cable_once() -> None:
            if not arrivals:
                shell("ip link set cable-b nomaster")  # packets vanish, and neither end is told
            arrivals.append(time.monotonic())

        reply = stream(fleet.front, body, pull_the_cable_once)
        assert reply == right and reply.engines == [PREFILLER, DECODER]
        assert fleet.front.metric("baton_failovers_total") >= 1 and fleet.engines()[DECODER]["state"] == "down"
        pause = max(later - earlier for earlier, later in itertools.pairwise(arrivals))

        shell("ip link set cable-b master switch")
        fleet.wait_until_idle()
        received = fleet.total("kv_received_tokens")
        assert received > 200
        topics = itertools.count()  # the first transfer may still meet the connection that was cut
        fleet.front.wait_until(lambda: stream(fleet.front, chat("sampled", next(topics))).engines == reply.engines)
    print(f"the reply was the same after a pause of {pause:.1f} s; {received} tokens of KV crossed the network")


if __name__ == "__main__":
    main(*(["--health-timeout", sys.argv[1]] if sys.argv[1:] else []))
