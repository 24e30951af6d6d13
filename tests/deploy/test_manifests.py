"""Validates deploy/ with Kubernetes's API server and with Compose. No pod runs."""

import json
import secrets
from pathlib import Path

import pytest
import yaml
from support import (
    DEPLOY,
    attempt,
    await_from,
    environment_of,
    free_port,
    make_certificates,
    output_of,
    render,
    run,
    running,
)

OVERLAYS = ["durable", "redis"]
COMPONENTS = sorted(path.name for path in (DEPLOY / "kubernetes/components").iterdir())
COMPATIBLE = [name for name in COMPONENTS if name != "service-mesh"]
TOKEN = secrets.token_hex()
PROGRAMS = DEPLOY.parent / "build/bin"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Runs it on a new cluster, whose namespace `check` is held to the restricted profile."""
    directory = tmp_path_factory.mktemp("cluster")
    token, port = secrets.token_hex(), free_port()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (directory / "tokens.csv").write_text(f"{token},check,check,system:masters\n")
    run("openssl", "genrsa", "-out", directory / "accounts.key", "2048")
    etcd = f"""etcd --listen-client-urls={store} --advertise-client-urls={store}
        --listen-peer-urls={peer} --initial-advertise-peer-urls={peer}
        --initial-cluster=default={peer}"""
    api = f"""kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port}
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=.
        --token-auth-file=tokens.csv --authorization-mode=RBAC
        --service-cluster-ip-range=10.96.0.0/24 --service-account-issuer=https://127.0.0.1:{port}
        --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key"""
    client = f"""kubectl --kubeconfig=/dev/null --cache-dir=cache --token={token}
        --server=https://127.0.0.1:{port} --certificate-authority=apiserver.crt"""

    def call(arguments, **options):
        return attempt(*client.split(), *arguments.split(), cwd=directory, **options)

    with running(*etcd.split(), cwd=directory), running(*api.split(), cwd=directory) as server:
        await_from(server, lambda: call("get --raw /readyz").returncode == 0)
        output_of(call("create namespace check"))
        output_of(call("label namespace check pod-security.kubernetes.io/warn=restricted"))
        yield call


@pytest.fixture
def dry_run(kubectl):
    apply = "apply -n check -f - --dry-run=server --validate=strict --warnings-as-errors"
    return lambda text: kubectl(apply, input=text)


def spec_of(kind, *kustomization):
    objects = yaml.safe_load_all(render(*kustomization))
    (spec,) = (item["spec"] for item in objects if item["kind"] == kind)
    return spec


@pytest.mark.parametrize("components", [[], *([name] for name in COMPONENTS), COMPATIBLE], ids=str)
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_api_server_accepts(dry_run, overlay, components):
    assert "deployment.apps/tensorops created" in output_of(dry_run(render(overlay, *components)))


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("runAsNonRoot: true", "runAsNonRoot: false", "would violate PodSecurity"),
        ("readinessProbe", "readynessProbe", "unknown field"),
    ],
)
def test_the_api_server_would_notice(dry_run, right, wrong, complaint):
    result = dry_run(render("durable").replace(right, wrong))
    assert result.returncode != 0
    assert complaint in result.stderr


def test_deleting_the_durable_overlay_leaves_its_volume(kubectl):
    overlay = DEPLOY / "kubernetes/durable"
    output_of(kubectl("create namespace kept"))
    output_of(kubectl(f"apply -n kept -f {overlay}/volume.yaml"))
    output_of(kubectl(f"apply -n kept -k {overlay}"))
    output_of(kubectl(f"delete -n kept -k {overlay} --wait=false"))
    (left,) = json.loads(output_of(kubectl("get -n kept deployments,pvc -o json")))["items"]
    assert "deletionTimestamp" not in left["metadata"]
    volumes = spec_of("Deployment", "durable")["template"]["spec"]["volumes"]
    assert {"claimName": left["metadata"]["name"]} in [
        volume.get("persistentVolumeClaim") for volume in volumes
    ]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_only_the_ports_for_calls_are_open_to_every_pod(overlay):
    pod = spec_of("Deployment", overlay)["template"]
    ports = {it["name"]: it["containerPort"] for it in pod["spec"]["containers"][0]["ports"]}
    policy = spec_of("NetworkPolicy", overlay)
    assert policy["podSelector"]["matchLabels"] == pod["metadata"]["labels"]
    assert policy["policyTypes"] == ["Ingress"]
    calls, metrics = policy["ingress"]
    assert calls == {"ports": [{"port": ports["grpc"]}, {"port": ports["http"]}]}
    assert metrics["ports"] == [{"port": ports["metrics"]}]
    # An empty list or selector would match everyone.
    assert metrics["from"]
    assert all(peer["namespaceSelector"]["matchLabels"] for peer in metrics["from"])


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_everything_selects_the_pods(overlay):
    """The API server does not mind a selector that matches nothing."""
    objects = list(yaml.safe_load_all(render(overlay)))
    (deployment,) = (item for item in objects if item["kind"] == "Deployment")
    pod = deployment["spec"]["template"]
    ports = {port["name"] for port in pod["spec"]["containers"][0]["ports"]}
    for item in objects:
        spec = item["spec"]
        if item["kind"] == "Service":
            assert spec["selector"] == pod["metadata"]["labels"]
            assert {port["targetPort"] for port in spec["ports"]} <= ports
        elif item["kind"] == "PodDisruptionBudget":
            assert spec["selector"]["matchLabels"] == pod["metadata"]["labels"]
        elif item["kind"] == "HorizontalPodAutoscaler":
            assert spec["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
            assert "replicas" not in deployment["spec"]


def test_a_rolling_update_waits_for_clients_to_learn_of_each_new_pod():
    dns_cache_seconds, seconds_between_resolutions = 30, 1
    spec = spec_of("Deployment", "redis")
    assert spec["minReadySeconds"] > dns_cache_seconds + seconds_between_resolutions
    # Otherwise an old pod could go before any new one had waited.
    assert spec["strategy"]["rollingUpdate"]["maxUnavailable"] == 0


@pytest.fixture
def objects(tmp_path):
    """The Secrets that every overlay needs."""
    make_certificates(tmp_path, "DNS:tensorops")
    return {
        "tensorops-tokens": {"tokens": f"read-write {TOKEN}\n"},
        "tensorops-tls": {
            name: (tmp_path / name).read_text() for name in ("ca.crt", "tls.crt", "tls.key")
        },
    }


def check_pod_serves(kustomization, objects, root):
    """Gives the checkout's programs the pod's environment, with its Secrets under `root`.

    Returns whether the server also answered a client without TLS.
    """
    pod = spec_of("Deployment", *kustomization)["template"]["spec"]
    (server,) = pod["containers"]
    paths = {mount["name"]: mount["mountPath"] for mount in server["volumeMounts"]}
    for volume in (volume for volume in pod["volumes"] if "secret" in volume):
        assert "items" not in volume["secret"], "a pod waits for each key that is listed"
        directory = Path(f"{root}{paths[volume['name']]}")
        directory.mkdir(parents=True)
        for name, text in objects[volume["secret"]["secretName"]].items():
            (directory / name).write_text(text)
    environment = {"TENSOROPS_STORE": f"dir:{root}/maps", "TENSOROPS_METRICS_LISTEN": "off"} | {
        name: f"{root}{value}" if value.startswith("/") else value
        for name, value in environment_of(server, objects).items()
    }

    # The image's address must be allowed. The missing pipelines stop the server before it listens.
    program, absent = PROGRAMS / "tensorops-server", root / "absent"
    stopped = attempt(program, "--listen", "0.0.0.0:0", "--pipelines", absent, env=environment)
    assert str(absent) in stopped.stderr

    ready = root / "addresses"
    command = [program, "--listen", "127.0.0.1:0", "--address-file", ready]
    with running(*command, env=environment) as process:
        await_from(process, ready.exists)
        address = dict(line.split() for line in ready.read_text().splitlines())["grpc"]
        plain = {"TENSOROPS_ADDRESS": address, "PATH": str(PROGRAMS)}
        probe = server["readinessProbe"]["exec"]["command"]
        await_from(process, lambda: attempt(*probe, env=environment | plain).returncode == 0)
        client = environment | plain | {"TENSOROPS_TOKEN": TOKEN}
        run("tensorops", "map", "load", "items", "-", input="id,x\n1,0.5\n", env=client)
        assert run("tensorops", "map", "size", "items", env=client) == "1\n"
        return attempt(*probe, env=plain).returncode == 0


@pytest.mark.parametrize("components", [[], ["mutual-tls"], ["service-mesh"]], ids=str)
def test_the_durable_overlay_needs_tls_unless_a_mesh_encrypts(components, objects, tmp_path):
    if in_mesh := components == ["service-mesh"]:
        del objects["tensorops-tls"]
    assert check_pod_serves(["durable", *components], objects, tmp_path) == in_mesh


@pytest.mark.parametrize("password", [None, "sesame"])
def test_the_redis_overlay_serves_by_tls_with_or_without_a_password(password, objects, tmp_path):
    port = str(free_port())
    objects["tensorops-redis"] = {"address": f"redis://127.0.0.1:{port}"}
    redis = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--appendonly", "yes"]
    if password:
        objects["tensorops-redis"]["password"] = password
        redis += ["--requirepass", password]
    with running(*redis, cwd=tmp_path):
        assert not check_pod_serves(["redis"], objects, tmp_path)


def test_the_redis_overlay_presents_a_client_certificate(objects, tmp_path):
    directory, port = tmp_path / "redis", free_port()
    directory.mkdir()
    make_certificates(directory, "IP:127.0.0.1")
    objects["tensorops-redis"] = {"address": f"rediss://127.0.0.1:{port}"} | {
        name: (directory / name).read_text() for name in ("ca.crt", "tls.crt", "tls.key")
    }
    redis = f"""redis-server --bind 127.0.0.1 --port 0 --tls-port {port} --appendonly yes
        --tls-cert-file tls.crt --tls-key-file tls.key --tls-ca-cert-file ca.crt"""
    with running(*redis.split(), cwd=directory):
        check_pod_serves(["redis", "redis-ca-cert", "redis-client-cert"], objects, tmp_path)


def test_compose_mounts_files_that_exist_and_publishes_on_loopback():
    config = run("docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--format", "json")
    services = json.loads(config)["services"]
    assert set(services) == {"tensorops", "prometheus", "grafana"}
    assert Path(services["tensorops"]["build"]["context"], "Dockerfile").exists()
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        for volume in service["volumes"]:
            assert volume["type"] == "volume" or Path(volume["source"]).exists()
