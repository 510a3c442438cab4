"""Checks the alert rules, the dashboard and the chart. scripts/lint runs it, with helm and promtool on PATH."""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml
from kubernetes_validate import utils as kubernetes  # type: ignore[import-untyped]

DEPLOY = Path(__file__).resolve().parent
MONITORING = DEPLOY / "monitoring"
CHART = DEPLOY / "helm/tidelog"
# The oldest that the chart allows, and the newest that the validator knows.
KUBERNETES_VERSIONS = ["1.30", "1.37"]
# The validator has no schema for these. It would pass over any unknown kind, and so over a misspelt one.
CUSTOM_KINDS = {
    ("monitoring.coreos.com/v1", "ServiceMonitor"),
    ("monitoring.coreos.com/v1", "PrometheusRule"),
    ("cert-manager.io/v1", "Certificate"),
}

Json = dict[str, Any]


def require(holds: object, otherwise: str) -> None:
    if not holds:
        sys.exit(f"error: {otherwise}")


def attempt(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, check=False, capture_output=True, text=True)


def run(*command: str | Path) -> str:
    done = attempt(*command)
    require(done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stdout}{done.stderr}")
    return done.stdout


def check_alerts() -> None:
    run("promtool", "check", "config", "--syntax-only", MONITORING / "prometheus.yaml")
    run("promtool", "check", "rules", MONITORING / "alerts.yaml")
    run("promtool", "test", "rules", MONITORING / "alerts.test.yaml")
    groups = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    alerts = {rule["alert"] for group in groups for rule in group["rules"]}
    tests = yaml.safe_load((MONITORING / "alerts.test.yaml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    # promtool is content when an alert that does not exist stays silent.
    for what, names in {
        "a test in which it fires": {case["alertname"] for case in cases if "exp_alerts" in case},
        "a test in which it is silent": {case["alertname"] for case in cases if "exp_alerts" not in case},
        "advice in docs/alerts.md": set(re.findall(r"`(Tidelog\w+)`", (DEPLOY.parent / "docs/alerts.md").read_text())),
    }.items():
        require(names == alerts, f"each alert needs {what}, and these do not match: {sorted(names ^ alerts)}")


def check_dashboard() -> None:
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    require(len({panel["id"] for panel in panels}) == len(panels), "two panels of the dashboard have one id")
    rules = [
        {"record": f"panel:{panel['id']}:{target['refId']}", "expr": target["expr"].replace("$__rate_interval", "5m")}
        for panel in panels
        for target in panel.get("targets", [])
    ]
    with tempfile.NamedTemporaryFile("w", prefix="dashboard-") as file:
        yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}, file)
        file.flush()
        run("promtool", "check", "rules", file.name)


def fault_of(manifest: Json, version: str) -> str | None:
    if (manifest["apiVersion"], manifest["kind"]) in CUSTOM_KINDS:
        # What every kind has in common can still be checked.
        manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": manifest["metadata"]}
    try:
        kubernetes.validate(manifest, version, strict=True)
    except (kubernetes.ValidationError, kubernetes.SchemaNotFoundError) as error:
        return f"{manifest['kind']} {manifest['metadata']['name']} on Kubernetes {version}: {error.message}"
    return None


def render(*flags: str) -> list[Json]:
    run("helm", "lint", "--strict", CHART, *flags)
    manifests = [
        manifest for manifest in yaml.safe_load_all(run("helm", "template", "logs", CHART, *flags)) if manifest
    ]
    for manifest, version in itertools.product(manifests, KUBERNETES_VERSIONS):
        fault = fault_of(manifest, version)
        require(not fault, f"with {' '.join(flags) or 'the defaults'}: {fault}")
    return manifests


def stateful_sets(manifests: list[Json]) -> dict[str, Json]:
    found = (manifest for manifest in manifests if manifest["kind"] == "StatefulSet")
    return {manifest["metadata"]["name"].removeprefix("logs-tidelog-"): manifest for manifest in found}


def check_chart() -> None:
    defaults = stateful_sets(render())
    for name, manifest in defaults.items():
        variables = {it["name"]: it.get("value") for it in manifest["spec"]["template"]["spec"]["containers"][0]["env"]}
        require(variables["TIDELOG_LISTEN"].startswith("[::]:"), f"{name} does not listen on both IPv4 and IPv6")
        require(
            "TIDELOG_TLS_DIR" in variables and "TIDELOG_INSECURE" not in variables, f"{name} is insecure by default"
        )

    files = f"--set-file=monitoring.rules={MONITORING}/alerts.yaml,monitoring.dashboard={MONITORING}/dashboard.json"
    for example in sorted((DEPLOY / "helm/examples").glob("*.yaml")):
        render(f"--values={example}", files)

    scaled = stateful_sets(render("--set=zones={a,b,c},bookie.replicas=4,broker.replicas=7"))
    replicas = {name: manifest["spec"]["replicas"] for name, manifest in scaled.items()}
    expected = {"metadata": 3, "bookie-a": 2, "bookie-b": 1, "bookie-c": 1, "broker": 7}
    require(replicas == expected, f"4 bookies and 7 brokers in 3 zones became {replicas}")

    for wrong in ["bookie.replica=4", "metadata.replicas=2", "store.url=logs", "broker.kafka.advertise=shared:9092"]:
        require(attempt("helm", "template", CHART, "--set", wrong).returncode, f"the chart accepts {wrong}")

    # The validator must be able to fail.
    sound = json.dumps(defaults["bookie"])
    for right, wrong in [("readOnlyRootFilesystem", "readOnlyRoot"), (": 7640", ': "7640"'), ("apps/v1", "apps/v2")]:
        broken = json.loads(sound.replace(right, wrong))
        require(fault_of(broken, KUBERNETES_VERSIONS[0]), f"the validator accepts {wrong} in place of {right}")


if __name__ == "__main__":
    check_alerts()
    check_dashboard()
    check_chart()
