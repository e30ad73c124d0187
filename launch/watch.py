"""Keeps one job running on a provider's hosts until it ends."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from jaxdialog.errors import UserError
from launch import hosts as remote
from launch.gcloud import GcloudError, say
from launch.hosts import Host

POLL_SECONDS = 60
FAILED_POLLS = 30  # in a row, before giving up
INTERRUPTED = {"143", "lost", "new"}  # a SIGTERM, a host that restarted, a host that was replaced
LOST_PEER = "134"  # how the others end when one host dies, so any other status is nearer the cause
MOST_ABORTS, HEALTHY_POLLS = 3, 60  # a fault may end in 134 too: so many in a row, unless the job ran so long between
T = TypeVar("T")


class Provider(Protocol):
    """Where hosts come from."""

    def hosts(self) -> list[Host]:
        """All of them, or none if any is not up. It changes nothing."""

    def provide(self) -> list[Host]:
        """Like `hosts`, but takes the next step towards having them."""

    def summary(self) -> str:
        """What exists and is billed."""


class Unreachable(UserError):
    pass


def patiently(action: Callable[[], T]) -> T:
    failures = 0
    while True:
        try:
            return action()
        except GcloudError as error:
            if (failures := failures + 1) == FAILED_POLLS:
                raise Unreachable(f"Gave up after {failures} tries: {error}") from None
            say(f"Trying again: {error}")
        time.sleep(POLL_SECONDS)


@dataclass
class Watch:
    provider: Provider
    bundle: Path
    job: str
    extras: str
    max_restarts: int
    starts: int = 0
    _starting: bool = False  # a start was cut short, so some hosts still tell of the one before
    _polls: int = 0  # since the last start
    _aborts: int = 0

    def until_end(self) -> tuple[list[Host], str]:
        """The hosts and how the job ended: `finished`, `stopped`, or what went wrong."""
        self.provider.provide()  # a failure of the first request is a mistake, so it is not tried again
        while not (ending := patiently(self._poll)):
            time.sleep(POLL_SECONDS)
        return ending

    def _poll(self) -> tuple[list[Host], str] | None:
        end = self._look(hosts) if (hosts := self.provider.provide()) else None
        return (hosts, end) if end else None

    def _look(self, hosts: list[Host]) -> str | None:
        states = remote.states(hosts)
        if any(state.word == "running" and state.job != self.job for state in states):
            raise UserError("These hosts are running a job with other arguments; let it end, or `stop` it first.")
        words = {state.word if state.job == self.job else "new" for state in states}
        if self._starting or not (self.starts or "running" in words):
            self._start(hosts)
            return None
        if not self.starts:
            say("The job is already running, with the code that it was started with. Watching it.")
            self.starts = 1
        if "stopped" in words:
            return "stopped"
        self._polls += 1
        if self._polls >= HEALTHY_POLLS:
            self._aborts = 0
        aborted = words - {"running", "0"} == {LOST_PEER}
        if aborted or words & INTERRUPTED:  # whatever the others' statuses: they fail when one of them goes
            if "running" in words and any(state.word == "stopped" for state in remote.states(hosts, after="halt")):
                return "stopped"
            self._aborts += aborted
            if self._aborts == MOST_ABORTS:
                return f"The job aborted {MOST_ABORTS} times in a row, with status {LOST_PEER}; see the logs above."
            if self.starts > self.max_restarts:
                return f"The job was interrupted {self.starts} times; run the command again, or raise --max_restarts."
            say("The job was interrupted, and will resume from its last checkpoint.")
            self._start(hosts)
            return None
        for host, state in sorted(zip(hosts, states, strict=True), key=lambda pair: pair[1].word == LOST_PEER):
            if state.word not in ("running", "0"):
                return f"The job failed with status {state.word} on {host}; see its log above. It was not restarted."
        return None if "running" in words else "finished"

    def _start(self, hosts: list[Host]) -> None:
        self._starting = True
        remote.start(hosts, self.bundle, self.job, self.extras)
        self._starting, self._polls = False, 0
        self.starts += 1
        say(f"Started on {len(hosts)} host(s). Keep this command running: it restarts the job and sees to its end.")
