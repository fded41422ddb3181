"""Chooses a tenant's next work, and judges whether a fault excuses its failure."""

from __future__ import annotations

import random
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from harness.processes import Failed

from . import work
from .callers import Caller, Cli, Conflict, Missing, Server
from .faults import DISK, KILLED, SERVER, STORE, Faults
from .tally import Tally
from .tenant import AREAS, BUCKET_AREA, Tenant


class Job(NamedTuple):
    do: work.Work
    by: str = Cli.title
    area: str = BUCKET_AREA

    def labels(self) -> list[str]:
        name = self.do.__name__.replace("_", " ")
        return [f"{name} by {self.by}", *([f"{name} in {self.area}"] if self.do in work.ON_FILES else [])]


WAYS = [Cli.title, Server.title]
JOBS = {Job(do, by, area): weight for do, weight in work.ON_FILES.items() for by in WAYS for area in AREAS}
JOBS |= {Job(do, by): weight for do, weight in work.ON_SANDBOXES.items() for by in WAYS}
REQUIRED = [label for job in [*JOBS, *(Job(work.create, by) for by in WAYS)] for label in job.labels()]


class Worker:
    """A lasting one's supervisor is never stopped or killed, so that what it leaks adds up."""

    def __init__(self, tenant: Tenant, faults: Faults, tally: Tally, seed: str, *, is_lasting: bool) -> None:
        self.tenant, self.is_lasting = tenant, is_lasting
        self.busy: tuple[float, Job] | None = None
        self._faults, self._tally, self._chance = faults, tally, random.Random(seed)
        self._strays: list[str] = []
        self._calm_since = time.monotonic()
        # A removal that failed may have taken place, or be about to.
        self._is_leaving = False

    def begin(self) -> None:
        self._attempt(Job(work.create, self._chance.choice(WAYS)))
        if self.is_lasting:
            self._faults.spare(self.tenant.name)
            # Whatever is set up at its first use is no leak.
            jobs = [Job(do, Server.title, area) for do in (work.write, work.upload) for area in AREAS]
            jobs += [Job(do, Server.title) for do in (work.apply, work.background, work.pause, work.compare)]
            for job in jobs:
                self._attempt(job, self.tenant.site.steady)

    def run(self, stop: threading.Event, gap: float) -> None:
        while not stop.wait(self._chance.expovariate(1 / gap)):
            self._tidy(self._chance.choice(WAYS))
            while self.tenant.name and not self._is_leaving:
                with suppress(work.NothingToDo):
                    self._do(self._choose())
                    break

    def rest(self) -> None:
        """Once the faults are over, it checks everything and leaves nothing running."""
        self._tidy(Cli.title)
        self._attempt(Job(work.recover))
        self._attempt(Job(work.kill_commands))

    def end(self) -> None:
        self.is_lasting = False
        self._attempt(Job(work.hibernate))
        self._attempt(Job(work.compare))
        self._do(Job(work.remove))
        self.tenant.check_synced()

    def _choose(self) -> Job:
        missing = self._tally.missing()
        wanted = [job for job in JOBS if not missing.isdisjoint(job.labels())]
        if wanted and self._chance.random() < 0.8:
            return self._chance.choice(wanted)
        return self._chance.choices(list(JOBS), list(JOBS.values()))[0]

    def _tidy(self, by: str) -> None:
        while self._strays and self._attempt(Job(work.remove_stray, by)):
            pass
        if self._is_leaving:
            self._attempt(Job(work.remove, by))
        if not self.tenant.name:
            self._attempt(Job(work.create, by))
        now = time.monotonic()
        is_over = self._faults.outage_since(self._calm_since) and not self._faults.outage_since(now)
        if is_over and self.tenant.name and not self._is_leaving:
            before, self._calm_since = self._calm_since, now
            if not self._attempt(Job(work.recover, by)):
                self._calm_since = before

    def _do(self, job: Job) -> None:
        if job.do is work.remove:
            if self.is_lasting:
                raise work.NothingToDo
            self._is_leaving = self._attempt(job._replace(do=work.prepare_removal))
        if job.do is not work.remove or self._is_leaving:
            self._attempt(job)

    def _attempt(self, job: Job, caller: Caller | None = None) -> bool:
        tenant, site, faults = self.tenant, self.tenant.site, self._faults
        servers = [site.mortal, site.steady]
        caller = caller or (site.cli if job.by == Cli.title else self._chance.choice(servers))
        step = work.Step(
            tenant, caller, self._chance, faults, job.area, self._calm_since, self._strays, self.is_lasting
        )
        name, began, title = tenant.name, time.monotonic(), ", ".join(job.labels())
        self.busy = began, job
        try:
            with faults.exposed(name, caller):
                job.do(step)
        except Failed as failure:
            self._tally.trace(f"{name}: {title} failed after {time.monotonic() - began:.2f} s: {failure}")
            self._judge(job, step, began, failure)
            return False
        finally:
            self.busy = None
            self._is_leaving &= bool(tenant.name)
        self._tally.trace(f"{name or tenant.name}: {title}, {time.monotonic() - began:.2f} s")
        self._tally.count("acknowledged", *job.labels())
        return True

    def _judge(self, job: Job, step: work.Step, began: float, failure: Failed) -> None:
        faults, tenant = self._faults, self.tenant
        if job.do is work.remove and isinstance(failure, Missing):
            return work.removed(step)
        if job.do is work.remove and isinstance(failure, Conflict):
            self._is_leaving = False
            if not tenant.is_quiet():
                return None
        # Looking for commits takes a wake.
        needs_no_room = [
            work.flush,
            work.discard,
            work.remove_stray,
            *([] if tenant.repository else [work.remove]),
        ]
        # An outage's effects may last until `recover`. The next use after a kill simply has to work.
        excuses = {
            KILLED: any(faults.since(name, began) for name in [tenant.name, *self._strays]),
            SERVER: step.caller is tenant.site.mortal and faults.since(SERVER, began),
            DISK: job.do not in needs_no_room and faults.since(DISK, self._calm_since),
            STORE: faults.since(STORE, self._calm_since),
        }
        if isinstance(failure, Conflict | Missing) and not excuses[KILLED] and not excuses[SERVER]:
            excuses.clear()
        if excuse := next((fault for fault, applies in excuses.items() if applies), None):
            return self._tally.count("failed", f"work failed as {excuse}")
        said = "; ".join([str(failure), *tenant.causes()])
        return tenant.find(f"{job.labels()[-1]} failed for no reason: {said}")
