"""Which requests go wrong, and how.

| Fault | |
|---|---|
| `429`, `500`, `502`, `503` | That status, and nothing is done |
| `410` | `sandbox_stream_closed`: the API lost touch with a machine that still runs |
| `lost` | It is done, and the connection closes with no reply |
| `late` | It is done, and the reply is a 502 |
| `torn` | The reply's stream breaks within its first record, which for a command has its id |
| `cut` | The reply's stream breaks within a record |
| `closed` | The reply's stream ends with the record `sandbox_stream_closed` |
| `slow` | Each chunk of the reply's stream takes a second |
| `stop` | The session stops first |
"""

import random
import threading
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from . import schema
from .api import ROUTES
from .schema import Json

KINDS = "429|500|502|503|410|lost|late|torn|cut|closed|slow|stop"
ANYWHERE = ("429", "500", "503", "lost", "late")
# For each route, the chance of a fault and those to choose from. Input is most of the traffic.
WEATHER = {
    **dict.fromkeys(ROUTES, (0.05, ANYWHERE)),
    "run": (0.1, (*ANYWHERE, "torn", "cut", "closed")),
    "stdin": (0.005, ANYWHERE),
    "logs": (0.25, ("429", "503", "410", "torn", "cut", "closed")),
    "read": (0.05, (*ANYWHERE, "torn", "cut")),
}
# Where a planned fault meets a stream. It is fixed, since a test relies on what the client does next.
PLANNED_CHUNK = 2


@dataclass(frozen=True)
class Fault:
    kind: str
    chunk: int

    @property
    def breaks_at(self) -> int | None:
        """The chunk of a stream with which it comes. If there are fewer, it comes after the last."""
        return {"torn": 0, "cut": self.chunk, "closed": self.chunk}.get(self.kind)


class Faults:
    def __init__(self, stormy_project: str | None) -> None:
        """Requests for `stormy_project` fail at random, but never the same one twice."""
        self._stormy = stormy_project
        self._lock = threading.Lock()
        self._planned: defaultdict[tuple[str, str], deque[str | None]] = defaultdict(deque)
        self._spoilt: set[int] = set()
        self._requests: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.injected: Counter[str] = Counter()

    def plan(self, project: str, request: object) -> None:
        """Takes `{route: [fault or null, ...]}`, for that route's next requests."""
        each = schema.many(lambda fault: fault is None or schema.text(KINDS)(fault))
        with self._lock:
            for route, faults in schema.check(request, dict.fromkeys(ROUTES, each)).items():
                self._planned[project, route] = deque(faults)

    def report(self, project: str) -> Json:
        with self._lock:
            left = {route: [*it] for (owner, route), it in self._planned.items() if owner == project and it}
            return {"requests": dict(self._requests[project]), "faultsLeft": left}

    def draw(self, project: str, route: str, identity: int) -> Fault | None:
        with self._lock:
            self._requests[project][route] += 1
            chance, choices = WEATHER[route]
            fault = None
            if planned := self._planned.get((project, route)):
                if kind := planned.popleft():
                    fault = Fault(kind, PLANNED_CHUNK)
            elif project == self._stormy and identity not in self._spoilt and random.random() < chance:
                fault = Fault(random.choice(choices), random.randrange(6))
                self._spoilt.add(identity)
            if fault:
                self.injected[fault.kind] += 1
            return fault
