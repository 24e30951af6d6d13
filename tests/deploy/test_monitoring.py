"""Runs the alert rules and the dashboard's queries on a Prometheus that scrapes a busy server."""

import json
import re
import time
from contextlib import suppress
from functools import partial
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from support import DEPLOY, PIPELINES, ROOT, attempt, await_from, free_port, run, running

ALERTS = DEPLOY / "prometheus/alerts.yml"
ALERT_TESTS = ROOT / "tests/deploy/alerts_test.yml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
QUERIES = [
    pytest.param(target["expr"], id=f"{panel['title']} {target['refId']}")
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
]


def fetch(address, path, **parameters):
    url = f"http://{address}/{path}?{urlencode(parameters)}"
    with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    ready = tmp_path_factory.mktemp("server") / "addresses"
    command = "tensorops-server --listen 127.0.0.1:0 --metrics-listen 127.0.0.1:0"
    command += f" --store dir:{ready.parent}/maps"
    with running(*command.split(), "--address-file", ready, "--pipelines", PIPELINES) as process:
        await_from(process, ready.exists)
        yield dict(line.split() for line in ready.read_text().splitlines())


def make_calls(address):
    """Some of every kind that a panel shows."""
    tensorops = ["tensorops", "--address", address]
    load = [*tensorops, "load", "--rate", "200", "--warmup", "0s", "--duration", "500ms"]
    run(*load, "--max-errors", "100%")
    run(*load, "--max-errors", "100%", "--pipeline", "bins")
    run(*tensorops, "map", "load", "items", "-", "--replace", input="id,x\n1,0.5\n")
    run(*tensorops, "map", "lookup", "items", "1,2", "--default", "0")
    assert attempt(*tensorops, "map", "lookup", "absent", "1").returncode == 1


@pytest.fixture(scope="module")
def query(server, tmp_path_factory):
    """Asks a Prometheus with deploy/'s configuration, which has seen the counters rise."""
    directory = tmp_path_factory.mktemp("prometheus")
    config = (DEPLOY / "prometheus/prometheus.yml").read_text()
    config = config.replace("tensorops:9464", server["metrics"]).replace("15s", "1s")
    (directory / "prometheus.yml").write_text(config.replace(ALERTS.name, str(ALERTS)))
    address = f"127.0.0.1:{free_port()}"

    def ask(expression):
        return json.loads(fetch(address, "api/v1/query", query=expression))["data"]["result"]

    def has_scraped_since(moment):
        with suppress(URLError):
            return ask(f"timestamp(tensorops_ready) > {moment}")

    # Debian's build has other defaults: the system's own configuration and data.
    files = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with running("prometheus", f"--web.listen-address={address}", *files, cwd=directory) as process:
        for _ in range(2):
            make_calls(server["grpc"])
            await_from(process, partial(has_scraped_since, time.time()))
        yield ask


def test_promtool_accepts_the_configuration():
    run("promtool", "check", "config", "--lint-fatal", DEPLOY / "prometheus/prometheus.yml")


def test_each_alert_fires_when_it_should():
    run("promtool", "test", "rules", ALERT_TESTS)
    tests = yaml.safe_load(ALERT_TESTS.read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    fired = {case["alertname"] for case in cases if "exp_alerts" in case}
    assert fired == {rule["alert"] for rule in RULES if "alert" in rule}


def test_the_runbook_explains_each_alert():
    section = (ROOT / "docs/operations.md").read_text().split("\n## Alerts\n")[1].split("\n## ")[0]
    explained = re.findall(r"^\| `(\w+)` \|", section, re.M)
    alerts = {rule["alert"] for rule in RULES if "alert" in rule}
    assert {f"Tensorops{name}" for name in explained} == alerts


def test_promtool_accepts_the_metrics(server, query):
    metrics = fetch(server["metrics"], "metrics")
    assert 'tensorops_map_rows{map="items"} 1' in metrics
    run("promtool", "check", "metrics", input=metrics)


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.get("alert", rule.get("record")))
def test_rule_reads_real_series_and_is_quiet_on_a_sound_server(query, rule):
    for name in re.findall(r"\btensorops_\w+(?![\w:])", rule["expr"]):
        assert query(name), f"the server has no {name}"
    answer = query(rule["expr"])
    # Latency depends on the machine.
    if rule.get("alert") != "TensoropsSlowCalls":
        assert bool(answer) == ("record" in rule)


def test_rules_name_real_methods_and_reasons(query):
    methods = {series["metric"]["method"] for series in query("tensorops_calls_in_flight")}
    reasons = re.findall(r"REASON_(\w+) =", (ROOT / "proto/tensorops/v1/errors.proto").read_text())
    known = {"method": methods, "reason": set(reasons)}
    for label, values in re.findall(r'(method|reason)[=!]~?"([^"]+)"', ALERTS.read_text()):
        assert set(values.split("|")) <= known[label]


@pytest.mark.parametrize("expression", QUERIES)
def test_dashboard_query_has_data(query, expression):
    for variable, value in {"job": "tensorops", "instance": ".*", "__rate_interval": "5m"}.items():
        expression = expression.replace(f"${variable}", value)
    # A fallback to zero would hide a misspelt name.
    for name in re.findall(r"tensorops_\w+", expression):
        assert query(name), f"the server has no {name}"
    values = [series["value"][1] for series in query(expression)]
    assert values
    assert "NaN" not in values


def test_dashboard_variables_have_values(query):
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            assert query(series.replace("$job", "tensorops"))[0]["metric"][label]
