"""What the chart makes of its values."""

import json
import re
from pathlib import Path

import pytest

from release import CHART, run


def render(**values):
    """The objects by kind, as the API server would store them."""
    text = run(
        "helm", "template", "sandmount", CHART, "--values=-", stdin=json.dumps({"image": "a:1"} | values)
    )
    listed = run("kubectl", "apply", "--dry-run=client", "--output=json", "--filename=-", stdin=text)
    kinds = {}
    for item in json.loads(listed)["items"]:
        kinds.setdefault(item["kind"], []).append(item)
    return kinds


def test_it_passes_helms_linter_and_has_the_executables_version():
    run("helm", "lint", "--strict", CHART, "--set=image=a:1")
    [version] = re.findall(r'^version = "(.*)"', Path(CHART, "../../Cargo.toml").read_text(), re.M)
    assert f"appVersion: {version}\n" in run("helm", "show", "chart", CHART)


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"image": ""}, "deploy/Containerfile"),
        ({"sandboxes": {"storageclass": "fast"}}, "storageclass"),
        ({"server": {"replicas": "two"}}, "replicas"),
        ({"sandboxes": {"namespace": "shared"}}, "must not be the release's"),
    ],
)
def test_bad_values_are_refused(values, reason):
    with pytest.raises(RuntimeError, match=reason):
        command = ["helm", "template", "sandmount", CHART, "--namespace=shared", "--values=-"]
        run(*command, stdin=json.dumps({"image": "a:1"} | values))


def test_values_reach_the_server():
    sandboxes = {
        "namespace": "work",
        "createNamespace": False,
        "nodeSelector": {"pool": "agents", "zone": "a"},
        "tolerations": ["agents", "spot=true"],
        "allowImages": ["node:22", "registry.example.com/agents/*"],
        "max": 1_000_000,
        "maxAwake": 0,
    }
    made = render(apiKeySecret="ours", sandboxes=sandboxes)
    [server] = made["Deployment"][0]["spec"]["template"]["spec"]["containers"]
    env = {variable["name"]: variable.get("value", variable.get("valueFrom")) for variable in server["env"]}
    assert env["SANDMOUNT_API_KEY"] == {"secretKeyRef": {"name": "ours", "key": "api-key"}}
    assert env["SANDMOUNT_KUBE_NAMESPACE"] == "work"
    assert env["SANDMOUNT_KUBE_NODE_SELECTOR"] == "pool=agents,zone=a"
    assert env["SANDMOUNT_KUBE_TOLERATIONS"] == "agents,spot=true"
    assert env["SANDMOUNT_KUBE_ALLOW_IMAGES"] == "node:22,registry.example.com/agents/*"
    assert env["SANDMOUNT_KUBE_RUNTIME_CLASS"] == ""
    assert made["ResourceQuota"][0]["spec"]["hard"] == {"persistentvolumeclaims": "1000000"}
    assert [secret["metadata"]["name"] for secret in made["Secret"]] == ["sandmount-config"]
    assert "Namespace" not in made


def test_allowed_endpoints_open_the_network_policy():
    own = {"to": [{"podSelector": {"matchLabels": {"app": "minio"}}}]}
    made = render(
        allowEndpoints=["10.0.0.5:9000", "10.1.0.0/16", "minio.svc"], networkPolicy={"egress": [own]}
    )
    [egress] = [policy["spec"]["egress"] for policy in made["NetworkPolicy"] if "egress" in policy["spec"]]
    assert egress[2:] == [
        {"to": [{"ipBlock": {"cidr": "10.0.0.5/32"}}], "ports": [{"port": 9000}]},
        {"to": [{"ipBlock": {"cidr": "10.1.0.0/16"}}]},
        own,
    ]
