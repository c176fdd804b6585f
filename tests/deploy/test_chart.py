"""What the chart renders, and that its commands and variables make a working fleet."""

import json
import re
import shutil
import sys
import tomllib

import pytest

from tests.deploy.cluster import CHART, Cluster, container_of, helm, of_kind, render
from tests.support.models import tiny_llama
from tests.support.servers import free_port, wait_for

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="helm is not on PATH")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has all of 127.0.0.0/8")

POOLS = {"prefill": {"role": "prefill", "replicas": 1}, "decode": {"role": "decode", "replicas": 1}}
API_KEY = 'a key: with "quotes", $HOME and #'
API = {"Authorization": f"Bearer {API_KEY}"}
PROMPT = list(range(10, 310))
BODY = {"prompt": PROMPT, "max_tokens": 20, "seed": 3, "ignore_eos": True, "return_token_ids": True}


def variables(workload):
    return {entry["name"]: entry.get("value") or entry["valueFrom"] for entry in container_of(workload)["env"]}


def tiny_cluster(**values):
    engines = {"flags": {"kv-tokens": 8192, "backend": "cpu"}, "resources": {"requests": {"cpu": 0.5}}}
    return Cluster(render(model=tiny_llama(), port=free_port(), engines=engines, **values)).running()


def router_with_all_engines(cluster, headers=None):
    (router,) = cluster.behind("baton")

    def states():
        return [engine["state"] for engine in router.server.call("/fleet", headers=headers)[1]["engines"]]

    router.server.wait_until(lambda: states() == ["up", "up"])
    return router


@pytest.mark.parametrize("pools", [{}, POOLS])
def test_it_lints(pools):
    result = helm("lint", "--strict", pools=pools)
    assert result.returncode == 0, result.stdout


def test_every_pod_is_unprivileged_without_service_links_and_of_this_version():
    version = tomllib.loads((CHART.parents[1] / "pyproject.toml").read_text())["project"]["version"]
    workloads = of_kind(render("a-release-with-a-name-as-long-as-helm-allows-it-to-be", pools=POOLS), "StatefulSet")
    workloads |= of_kind(render(), "Deployment")
    assert len(workloads) == 3
    for name, workload in workloads.items():
        pod = workload["spec"]["template"]["spec"]
        assert len(name) <= 52
        assert pod["enableServiceLinks"] is False and pod["securityContext"]["runAsNonRoot"]
        assert f"USER {pod['securityContext']['runAsUser']}:" in (CHART.parent / "Dockerfile").read_text()
        assert pod["terminationGracePeriodSeconds"] > int(variables(workload)["BATON_DRAIN_TIMEOUT"])
        assert container_of(workload)["image"] == f"baton:{version}"


@pytest.mark.parametrize("release", ["chat.v1.2", "1.5b", "baton.eu", "a" * 38 + ".b--c"])
def test_any_release_name_gives_valid_service_names(release):
    manifests = render(release, config="# empty")
    services = of_kind(manifests, "Service")
    assert len(services) == 2
    assert all(re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", each["metadata"]["name"]) for each in manifests)
    (engines,), (router,) = of_kind(manifests, "StatefulSet").values(), of_kind(manifests, "Deployment").values()
    assert engines["spec"]["serviceName"] in services
    assert variables(router)["BATON_ENGINE"].startswith(f"http://{engines['spec']['serviceName']}.models.svc")


def test_a_pool_overrides_the_engines_settings_without_touching_other_pools():
    engines = {"gpus": 1, "nodeSelector": {"zone": "a"}, "cache": {"storageClass": "fast"}}
    pools = {
        "big": {"gpus": 4, "nodeSelector": {"card": "h100"}},
        "cpu": {"gpus": 0, "replicas": 0, "cache": {"persistent": False}},
    }
    sets = of_kind(render(engines=engines, pools=pools), "StatefulSet")
    big, cpu = sets["baton-big"], sets["baton-cpu"]

    assert container_of(big)["resources"]["limits"] == {"memory": "4Gi", "nvidia.com/gpu": 4}
    assert (variables(big)["BATON_DEVICE"], variables(big)["BATON_ENGINES"]) == ("cuda", "4")
    assert big["spec"]["template"]["spec"]["nodeSelector"] == {"zone": "a", "card": "h100"}
    (claim,) = big["spec"]["volumeClaimTemplates"]
    assert (claim["spec"]["accessModes"], claim["spec"]["storageClassName"]) == (["ReadWriteOnce"], "fast")

    assert container_of(cpu)["resources"]["limits"] == {"memory": "4Gi"} and "BATON_DEVICE" not in variables(cpu)
    assert cpu["spec"]["template"]["spec"]["nodeSelector"] == {"zone": "a"}
    assert cpu["spec"]["replicas"] == 0 and "volumeClaimTemplates" not in cpu["spec"]
    assert {"name": "cache", "emptyDir": {"sizeLimit": "20Gi"}} in cpu["spec"]["template"]["spec"]["volumes"]
    for pool in (big, cpu):
        assert {"name": "cache", "mountPath": variables(pool)["HOME"]} in container_of(pool)["volumeMounts"]


def test_flags_of_every_type_become_arguments():
    flags = {
        "cors-origin": ["https://a.example", "*"],
        "kv-tokens": 2_000_000,
        "max-waiting": 0,
        "sampling-defaults": {"top_p": 0.9},
        "served-model-name": "true",
        "trusted-network": True,
    }
    sets = of_kind(
        render(engines={"flags": flags}, pools={"a": {}, "b": {"flags": {"trusted-network": False}}}), "StatefulSet"
    )
    expected = [
        "--cors-origin=https://a.example",
        "--cors-origin=*",
        "--kv-tokens=2000000",
        "--max-waiting=0",
        '--sampling-defaults={"top_p":0.9}',
        "--served-model-name=true",
    ]
    assert container_of(sets["baton-a"])["args"][2:] == [*expected, "--trusted-network"]
    assert container_of(sets["baton-b"])["args"][2:] == expected


def test_keys_are_only_in_a_secret_which_may_be_the_users_own():
    manifests = render(keys={"cluster": "s3cret-1", "api": "s3cret-2", "hfToken": "s3cret-3"})
    assert sorted(Cluster(manifests).secrets.values()) == ["s3cret-1", "s3cret-2", "s3cret-3"]
    assert "s3cret" not in json.dumps(manifests)

    assert "s3cret" not in json.dumps(render(config='api-key = "s3cret-4"'))

    manifests = render(keys={"existingSecret": "mine"}, configSecret="my-config")
    assert not of_kind(manifests, "Secret")
    for workload in of_kind(manifests, "Deployment", "StatefulSet").values():
        assert variables(workload)["BATON_CLUSTER_KEY"] == {"secretKeyRef": {"name": "mine", "key": "cluster-key"}}
        volumes = workload["spec"]["template"]["spec"]["volumes"]
        assert {"name": "baton-config", "secret": {"secretName": "my-config"}} in volumes


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"image": {"repository": ""}}, "image.repository"),
        ({"engines": {"replica": 3}}, "replica"),
        ({"pools": {"fast": {"role": "prefil"}}}, "role"),
        ({"config": "port = 1", "configSecret": "mine"}, "not both"),
    ],
)
def test_a_wrong_value_is_named(values, named):
    result = helm("template", "baton", **values)
    assert result.returncode != 0 and named in result.stderr


@pytest.fixture(scope="module")
def alike():
    with tiny_cluster(keys={"api": API_KEY}) as cluster:
        yield cluster


@on_linux
def test_pools_move_kv_and_answer_as_engines_that_are_all_alike_do(alike):
    router = router_with_all_engines(alike, API).server
    assert [pod.server.call("/v1/completions", BODY)[0] for pod in alike.pods.values()] == [401] * 3
    status, expected = router.call("/v1/completions", BODY, API)
    assert status == 200 and len(expected["choices"][0]["token_ids"]) == 20

    with tiny_cluster(pools=POOLS) as pools:
        router = router_with_all_engines(pools).server
        assert router.call("/v1/completions", BODY)[1]["choices"] == expected["choices"]
        prefill, decode = pools.pods["baton-prefill-0"].server, pools.pods["baton-decode-0"].server
        # Here --host is one address, which would serve as the default. In a pod it is not.
        advertised = variables(pools.pods["baton-decode-0"].workload)["BATON_ADVERTISE_HOST"]
        assert advertised == {"fieldRef": {"fieldPath": "status.podIP"}}
        moved = len(PROMPT) - 1
        assert prefill.metric("baton_kv_sent_tokens_total") == decode.metric("baton_kv_received_tokens_total") == moved
        assert decode.metric("baton_computed_tokens_total") <= 21


@on_linux
def test_a_pause_restarts_no_pod_and_leaves_the_router_in_its_service(alike):
    router = router_with_all_engines(alike, API)
    key = {"Authorization": f"Bearer {alike.secrets['baton', 'cluster-key']}"}
    assert router.server.call("/control/pause", {}, key)[0] == 200
    assert router.passes("readinessProbe") and all(pod.passes("livenessProbe") for pod in alike.pods.values())
    assert router.server.call("/control/resume", {}, key)[0] == 200


@on_linux
def test_a_stopping_pod_hands_its_stream_and_kv_to_another(alike):
    router = router_with_all_engines(alike, API).server
    body = BODY | {"prompt": PROMPT[::-1], "max_tokens": 3000}
    pods = {f"{pod.ip}:{pod.port}": (pod, pod.server.workers()["engine-0"]) for pod in alike.behind("baton-engines")}
    with router.open("/v1/completions", body | {"stream": True}, API) as response:
        pod, engine = pods[response.getheader("x-baton-engine")]
        engine.suspend()  # so that the reply cannot end before the signal has taken effect
        pod.server.process.terminate()
        wait_for(lambda: not pod.passes("readinessProbe"))
        engine.resume()
        chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]

    assert pod.server.process.wait(pod.workload["spec"]["template"]["spec"]["terminationGracePeriodSeconds"]) == 0
    assert len(chunks[-1]["engines"]) == 2 and router.metric("baton_kv_received_tokens_total") >= len(PROMPT)
    ids = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    assert ids == router.call("/v1/completions", body, API)[1]["choices"][0]["token_ids"]


@on_linux
def test_one_config_file_gives_the_engines_their_models_and_the_router_its_keys():
    config = f"""
        kv-tokens = 8192
        models.a = {{ model = "{tiny_llama(0)}", aliases = ["default"], sampling-defaults = {{ max_tokens = 3 }} }}
        models.b = {{ model = "{tiny_llama(1)}", load = "on-demand" }}
        keys.alice = {{ key = "sk-alice" }}
        keys.bob = {{ key = "sk-bob", models = ["default"], tokens-per-minute = 1 }}
    """
    engines = {"replicas": 1, "resources": {"requests": {"cpu": 0.5}}}
    with Cluster(render(config=config, port=free_port(), engines=engines)).running() as cluster:
        router = cluster.behind("baton")[0].server

        def ask(model, key):
            body = {"model": model, "prompt": [5, 6], "ignore_eos": True} | ({"max_tokens": 2} if model == "b" else {})
            status, reply = router.call("/v1/completions", body, {"x-api-key": key})
            return (reply["model"], reply["usage"]["completion_tokens"]) if status == 200 else status

        router.wait_until(router.healthy)
        assert [ask("default", "sk-alice"), ask("b", "sk-alice"), ask("a", "sk-eve")] == [("a", 3), ("b", 2), 401]
        assert [ask("b", "sk-bob"), ask("a", "sk-bob"), ask("a", "sk-bob")] == [403, ("a", 3), 429]
