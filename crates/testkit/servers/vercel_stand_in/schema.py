"""What a request may hold. Anything else is refused."""

import re
from collections.abc import Callable, Mapping
from ipaddress import ip_network
from typing import Any

from .network import Policy

Json = dict[str, Any]
Check = Callable[[Any], object]
MINUTE = 60_000
# These two are the Hobby plan's.
MAX_LIFE = 45 * MINUTE
VCPUS = (1, 2, 4)
MEMORY_PER_VCPU = 2048


class Refusal(Exception):
    def __init__(self, status: int, code: str, message: str, **more: object) -> None:
        self.status = status
        self.body = {"error": {"code": code, "message": message, **more}}


def bad(message: str) -> Refusal:
    return Refusal(400, "bad_request", message)


def check(value: object, fields: Mapping[str, Check], *required: str) -> Json:
    if not isinstance(value, dict):
        raise bad("Invalid request: should be object.")
    for name in required:
        if name not in value:
            raise bad(f"Invalid request: missing required property `{name}`.")
    for name, item in value.items():
        if name not in fields:
            raise bad(f"Invalid request: should NOT have additional property `{name}`.")
        if not fields[name](item):
            raise bad(f"Invalid request: `{name}` is not valid.")
    return value


def flag(value: object) -> bool:
    return isinstance(value, bool)


def number(least: int, most: int = 2**53) -> Check:
    return lambda value: type(value) is int and least <= value <= most


def text(pattern: str = r"[^\0]*") -> Check:
    return lambda value: isinstance(value, str) and re.fullmatch(pattern, value)


def many(each: Check, most: int = 2**53) -> Check:
    return lambda value: isinstance(value, list) and len(value) <= most and all(map(each, value))


def table(key: Check, each: Check, most: int = 2**53) -> Check:
    return lambda it: isinstance(it, dict) and many(key, most)([*it]) and all(map(each, it.values()))


def nested(fields: Mapping[str, Check], *required: str) -> Check:
    return lambda value: check(value, fields, *required) is not None


def subnet(value: object) -> bool:
    try:
        return isinstance(value, str) and "/" in value and bool(ip_network(value, strict=False))
    except ValueError:
        return False


def policy(value: object) -> Policy:
    if isinstance(value, dict) and "mode" in value:
        return Policy(check(value, {"mode": text("allow-all|deny-all")})["mode"])
    domain = text(r"\*|(\*\.)?[a-zA-Z0-9.-]*[a-zA-Z]")
    rules = {
        "allow": lambda allow: many(domain)(allow) or table(domain, lambda rules: rules == [])(allow),
        "subnets": nested({"allow": many(subnet), "deny": many(subnet)}),
    }
    given = check(value, rules)
    subnets = given.get("subnets", {})
    lists = (given.get("allow", ()), subnets.get("allow", ()), subnets.get("deny", ()))
    return Policy("custom", *map(tuple, lists))


def resources(value: object) -> bool:
    given = check(value, {"vcpus": lambda vcpus: type(vcpus) is int and vcpus in VCPUS, "memory": number(1)})
    wanted = given.get("vcpus", 2) * MEMORY_PER_VCPU
    return bool(given.get("memory", wanted) == wanted)


PROJECT = text(r"prj_\w{1,124}")
BOOLEAN = text("true|false")
ENV = table(text(r"[^\0=]+"), text())
CREATE: dict[str, Check] = {
    "env": ENV,
    "image": text(),
    "keepLastSnapshots": nested(
        {"count": number(1, 10), "expiration": number(0), "deleteEvicted": flag}, "count"
    ),
    "name": text(r"[a-zA-Z0-9_-]{1,128}"),
    "networkPolicy": policy,
    "persistent": flag,
    "ports": many(number(1024, 65535), 15),
    "projectId": PROJECT,
    "region": text(r"[a-z]{3}\d"),
    "resources": resources,
    "snapshotExpiration": number(0),
    "tags": table(text(r"[^\0:]{1,128}"), text(r"[^\0]{0,256}"), 5),
    "timeout": number(1000, MAX_LIFE),
}
LIST: dict[str, Check] = {
    "cursor": text(r"\d+"),
    "limit": text(r"[1-9]|[1-4]\d|50"),
    "namePrefix": text(),
    "project": PROJECT,
    "sortBy": text("createdAt|name"),
    "sortOrder": text("asc|desc"),
    "tags": text("[^:]+:.*"),
}
RUN: dict[str, Check] = {
    "args": many(text()),
    "attachStdin": flag,
    "command": text(r"[^\0]+"),
    "cwd": text(),
    "env": ENV,
    "logs": flag,
    "sudo": flag,
    "timeout": number(100),
    "wait": flag,
}
STDIN: dict[str, Check] = {"close": flag, "data": text(r"[A-Za-z0-9+/]*={0,2}"), "offset": number(0)}
FILE: dict[str, Check] = {"cwd": text(), "path": text(r"[^\0]+")}
