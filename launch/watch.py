"""Keeps one job running on a provider's hosts until it ends."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from jaxdialog.errors import UserError
from launch import hosts as remote
from launch.gcloud import GcloudError, say
from launch.hosts import Host

POLL_SECONDS = 60
FAILED_POLLS = 30  # in a row, before giving up
INTERRUPTED = {"143", "lost", "new"}  # a SIGTERM, a host that restarted, a host that was replaced
LOST_PEER = "134"  # how the others end when one host dies, so any other status is nearer the cause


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


@dataclass
class Watch:
    provider: Provider
    bundle: Path
    job: str
    extras: str
    max_restarts: int
    starts: int = 0
    _starting: bool = False  # a start was cut short, so some hosts still tell of the one before

    def until_end(self) -> tuple[list[Host], str]:
        """The hosts and how the job ended: `finished`, `stopped`, or what went wrong."""
        self.provider.provide()  # a failure of the first request is a mistake, so it is not tried again
        failures = 0
        while True:
            try:
                if (hosts := self.provider.provide()) and (end := self._look(hosts)):
                    return hosts, end
                failures = 0
            except GcloudError as error:
                if (failures := failures + 1) == FAILED_POLLS:
                    raise Unreachable(f"Gave up after {failures} tries: {error}") from None
                say(f"Trying again: {error}")
            time.sleep(POLL_SECONDS)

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
        if words & INTERRUPTED:  # whatever the others' statuses: they fail when one of them goes
            if "running" in words and any(state.word == "stopped" for state in remote.states(hosts, after="halt")):
                return "stopped"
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
        self._starting = False
        self.starts += 1
        say(f"Started on {len(hosts)} host(s). Keep this command running: it restarts the job and sees to its end.")
