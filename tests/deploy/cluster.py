"""Render the chart, and run its pods as local processes, each on a loopback address of its own."""

import base64
import contextlib
import http.client
import json
import math
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tests.support.servers import BATON, Server

CHART = Path(__file__).parents[2] / "deploy/helm"
NAMESPACE = "models"

Manifest = dict[str, Any]


def helm(*arguments: str, **values: Any) -> subprocess.CompletedProcess[str]:
    command = ["helm", *arguments, str(CHART), "--namespace", NAMESPACE, "--values", "-"]
    text = json.dumps({"image": {"repository": "baton"}} | values)
    return subprocess.run(command, input=text, capture_output=True, text=True)


def render(release: str = "baton", **values: Any) -> list[Manifest]:
    result = helm("template", release, **values)
    assert result.returncode == 0, result.stderr
    return [manifest for manifest in yaml.safe_load_all(result.stdout) if manifest]


def of_kind(manifests: list[Manifest], *kinds: str) -> dict[str, Manifest]:
    return {manifest["metadata"]["name"]: manifest for manifest in manifests if manifest["kind"] in kinds}


def container_of(workload: Manifest) -> Manifest:
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    return container


@dataclass
class PodServer(Server):
    """All pods have one port, so it is the address that tells them apart."""

    ip: str

    @contextlib.contextmanager
    def open(
        self, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        with contextlib.closing(http.client.HTTPConnection(self.ip, self.port, timeout=120)) as connection:
            data = None if body is None else json.dumps(body)
            connection.request("GET" if body is None else "POST", path, data, dict(headers or {}))
            with connection.getresponse() as response:
                yield response


@dataclass
class Pod:
    name: str
    ip: str
    workload: Manifest
    server: Server | None = None

    @property
    def container(self) -> Manifest:
        return container_of(self.workload)

    @property
    def port(self) -> int:
        return self.container["ports"][0]["containerPort"]

    def is_behind(self, service: Manifest) -> bool:
        return service["spec"]["selector"].items() <= self.workload["spec"]["template"]["metadata"]["labels"].items()

    def passes(self, probe: str) -> bool:
        get = self.container[probe]["httpGet"]
        assert get["port"] == self.container["ports"][0]["name"]
        try:
            return self.server.call(get["path"])[0] == 200
        except OSError:
            return False


class Cluster:
    """Does the part of a kubelet and of the cluster's DNS."""

    def __init__(self, manifests: list[Manifest]) -> None:
        self.services = of_kind(manifests, "Service")
        self.secrets = {
            (name, key): base64.b64decode(value).decode()
            for name, secret in of_kind(manifests, "Secret").items()
            for key, value in secret["data"].items()
        }
        self.pods: dict[str, Pod] = {}
        for name, workload in of_kind(manifests, "Deployment", "StatefulSet").items():
            for index in range(workload["spec"]["replicas"]):
                pod = Pod(f"{name}-{index}", f"127.0.0.{len(self.pods) + 2}", workload)
                self.pods[pod.name] = pod

    def behind(self, service: str) -> list[Pod]:
        return [pod for pod in self.pods.values() if pod.is_behind(self.services[service])]

    @contextlib.contextmanager
    def running(self) -> Iterator["Cluster"]:
        with contextlib.ExitStack() as stack:
            for pod in self.pods.values():
                pod.server = stack.enter_context(self._start(pod))
            for pod in self.pods.values():
                for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                    if probe in pod.container:
                        pod.server.wait_until(lambda: pod.passes(probe))  # noqa: B023
            yield self

    @contextlib.contextmanager
    def _start(self, pod: Pod) -> Iterator[Server]:
        assert pod.container["command"] == ["baton"]
        with tempfile.TemporaryDirectory() as folder, (log_path := Path(folder, "log")).open("wb") as log:
            env = {name: value for name, value in os.environ.items() if not name.startswith("BATON_")}
            env |= self._variables(pod) | {"HOME": folder, "TMPDIR": folder}
            command = [*BATON, *self._with_secrets_mounted(pod, Path(folder))]
            process = subprocess.Popen(command, stdout=log, stderr=log, env=env, start_new_session=True)
            server = PodServer(pod.port, process, log_path, pod.ip)
            try:
                yield server
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                print(pod.name, server.log[-4000:], sep="\n")

    def _with_secrets_mounted(self, pod: Pod, root: Path) -> list[str]:
        """The container's arguments, for mounts that lie under `root`."""
        arguments = pod.container["args"]
        mounts = {mount["name"]: mount["mountPath"] for mount in pod.container["volumeMounts"]}
        for volume in pod.workload["spec"]["template"]["spec"]["volumes"]:
            if "secret" in volume:
                (folder := root / volume["name"]).mkdir()
                for (secret, key), value in self.secrets.items():
                    if secret == volume["secret"]["secretName"]:
                        (folder / key).write_text(value)
                arguments = [argument.replace(mounts[volume["name"]], str(folder)) for argument in arguments]
        return arguments

    def _variables(self, pod: Pod) -> dict[str, str]:
        values = {entry["name"]: self._value(pod, entry) for entry in pod.container["env"]}
        return {name: value for name, value in values.items() if value is not None}

    def _value(self, pod: Pod, entry: Manifest) -> str | None:
        match entry:
            case {"value": "0.0.0.0"}:  # all of a pod's addresses
                return pod.ip
            case {"value": str(value)}:
                for name, service in self.services.items():
                    if value == f"http://{name}.{NAMESPACE}.svc:{pod.port}":
                        assert service["spec"]["clusterIP"] == "None"
                        return ",".join(f"http://{other.ip}:{pod.port}" for other in self.behind(name))
                return value
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return pod.ip
            case {"valueFrom": {"resourceFieldRef": {"resource": "requests.cpu"}}}:
                return str(math.ceil(pod.container["resources"]["requests"]["cpu"]))
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key} as source}}:
                return self.secrets.get((name, key)) if source.get("optional") else self.secrets[name, key]
        raise AssertionError(f"a kubelet would not know {entry}")
