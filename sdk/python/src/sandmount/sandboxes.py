"""Builders for the `provider` option. In each, `env` is added to the sandbox's own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

from .options import Duration, Provider

__all__ = ["docker", "e2b", "kubernetes", "microvm", "native", "vercel"]


def _provider(name: str, **options: object) -> Provider:
    return cast(Provider, {"name": name} | {key: it for key, it in options.items() if it is not None})


def native(*, env: Mapping[str, str] | None = None) -> Provider:
    """Linux namespaces on the server's own machine. It is the default."""
    return _provider("native", env=env)


def microvm(*, env: Mapping[str, str] | None = None) -> Provider:
    """A virtual machine on the server's own machine."""
    return _provider("microvm", env=env)


def docker(*, env: Mapping[str, str] | None = None) -> Provider:
    """A container on the server's Docker engine."""
    return _provider("docker", env=env)


def kubernetes(
    *,
    env: Mapping[str, str] | None = None,
    runtime_class: str | None = None,
    node_selector: Mapping[str, str] | None = None,
    tolerations: Sequence[str] | None = None,
    storage: int | str | None = None,
    storage_class: str | None = None,
    image_pull_secret: str | Sequence[str] | None = None,
    schedule_timeout: Duration | None = None,
) -> Provider:
    """A pod in the server's cluster. A toleration is `KEY[=VALUE][:EFFECT]`."""
    return _provider(
        "kubernetes",
        env=env,
        runtime_class=runtime_class,
        node_selector=node_selector,
        tolerations=tolerations,
        storage=storage,
        storage_class=storage_class,
        image_pull_secret=image_pull_secret,
        schedule_timeout=schedule_timeout,
    )


def e2b(*, env: Mapping[str, str] | None = None, lease: Duration | None = None) -> Provider:
    """A machine from E2B, whose template is the sandbox's `image`. The server needs `E2B_API_KEY`.

    `lease` is how long it runs on after sandmount was last heard from. The default is 5 minutes.
    """
    return _provider("e2b", env=env, lease=lease)


def vercel(
    *,
    env: Mapping[str, str] | None = None,
    team_id: str | None = None,
    project_id: str | None = None,
    region: str | None = None,
    lease: Duration | None = None,
) -> Provider:
    """A machine from Vercel Sandbox. The server needs `VERCEL_TOKEN` or `VERCEL_OIDC_TOKEN`.

    `lease` is how long it runs on after sandmount was last heard from. The default is 5 minutes.
    """
    return _provider("vercel", env=env, team_id=team_id, project_id=project_id, region=region, lease=lease)
