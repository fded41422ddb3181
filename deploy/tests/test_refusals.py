"""What the cluster refuses reaches the caller with its reason, and leaves nothing behind."""

import json
import time
from contextlib import contextmanager

import pytest

import sandmount
from release import KINDS, run, wait_for
from sandmount import Sandbox, SandmountError

# Far above a busy machine's delays, and far below the minutes that a start may take.
PROMPTLY = 45


def refused(release, error, reason, **options):
    began = time.monotonic()
    with pytest.raises(error, match=reason) as caught:
        Sandbox.create(name="refused", **options, **release.service())
    assert time.monotonic() - began < PROMPTLY
    wait_for("what it made to go", lambda: not any(release.objects(kind, "refused") for kind in KINDS))
    return caught.value


def may(release, verb, resource, namespace):
    attributes = {"verb": verb, "resource": resource, "namespace": namespace}
    review = {"spec": {"user": release.account, "resourceAttributes": attributes}}
    return release.api.call("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", review)["status"][
        "allowed"
    ]


@contextmanager
def changed(release, path, change):
    """One of the release's objects is different for a while."""
    path = path.format(release.sandbox_namespace)
    original = release.api.call("GET", path)
    del original["metadata"]["resourceVersion"]
    edited = json.loads(json.dumps(original))
    change(edited)
    release.api.call("PUT", path, edited)
    try:
        yield
    finally:
        release.api.call("PUT", path, original)
        # That made its fields ours. With no field to change, this gives them back to Helm.
        release.api.call("PUT", path, original)


@pytest.mark.parametrize(
    ("verb", "resource"),
    [("create", "secrets"), ("create", "persistentvolumeclaims"), ("create", "pods"), ("watch", "pods")],
)
def test_a_missing_permission_is_named(release, verb, resource):
    def revoke(role):
        [rule] = [rule for rule in role["rules"] if resource in rule["resources"]]
        rule["verbs"].remove(verb)

    with changed(release, "/apis/rbac.authorization.k8s.io/v1/namespaces/{}/roles/sandmount", revoke):
        wait_for("it to take effect", lambda: not may(release, verb, resource, release.sandbox_namespace))
        refused(release, sandmount.PermissionError, f'cannot {verb} resource "{resource}"')
    wait_for("it to be back", lambda: may(release, verb, resource, release.sandbox_namespace))


def test_an_image_that_cannot_be_pulled_is_named(release):
    error = refused(release, SandmountError, "localhost/missing:1", profile="broken")
    assert "pull" in error.message


def test_a_pod_that_cannot_be_scheduled_says_why(release):
    refused(release, SandmountError, "Insufficient memory", memory="4000G")


@pytest.mark.parametrize("resource", ["persistentvolumeclaims", "pods"])
def test_a_full_quota_is_a_limit(release, resource):
    path = "/api/v1/namespaces/{}/resourcequotas/sandmount"

    def limit():
        return release.api.call("GET", path.format(release.sandbox_namespace))["status"]["hard"][resource]

    with changed(release, path, lambda quota: quota["spec"]["hard"].update({resource: "0"})):
        wait_for("it to take effect", lambda: limit() == "0")
        refused(release, sandmount.LimitError, "exceeded quota")
    wait_for("it to be back", lambda: limit() != "0")


def test_the_servers_account_has_nothing_outside_the_sandboxes_namespace(release):
    def rules(account, namespace):
        return run("kubectl", "auth", "can-i", "--list", f"--as={account}", f"--namespace={namespace}")

    nobody = f"system:serviceaccount:{release.namespace}:nobody"
    for namespace in (release.namespace, "kube-system"):
        assert rules(release.account, namespace) == rules(nobody, namespace)
    assert rules(release.account, release.sandbox_namespace) != rules(nobody, release.sandbox_namespace)
