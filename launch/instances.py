"""Compute Engine instances that the user made. They are never created, started or deleted here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxdialog.errors import UserError
from launch.gcloud import Gcloud, say
from launch.hosts import Host
from launch.job import Job

COORDINATOR_PORT = 8482


def check_paths(job: Job) -> None:
    if not (job.flags.get("--workdir") or "").startswith(("gs://", "/")):
        raise UserError("Give --workdir=gs://BUCKET/FOLDER after --, or an absolute path that all instances share.")


@dataclass
class Instances:
    gcloud: Gcloud
    names: Sequence[str]
    expect: str = "gpu"
    _were_up: bool = False
    _said: str = ""

    def at(self, address: str) -> list[Host]:
        """The hosts, given the internal address of the first."""
        return [
            Host(self.gcloud, name, None, (*self._cluster(number, address), f"JAXDIALOG_EXPECT={self.expect}"))
            for number, name in enumerate(self.names)
        ]

    def hosts(self) -> list[Host]:
        found = self.gcloud.listed("instances")
        if any(self._status(found, name) != "RUNNING" for name in self.names):
            return []
        return self.at(found[self.names[0]]["networkInterfaces"][0]["networkIP"])

    def provide(self) -> list[Host]:
        if hosts := self.hosts():
            self._were_up, self._said = True, ""
        elif not self._were_up:
            raise UserError(f"Not all of {', '.join(self.names)} are running in {self.gcloud.zone}; start them first.")
        elif (now := self.summary()) != self._said:
            self._said = now
            say(f"Waiting until all instances run again. {now}")
        return hosts

    def summary(self) -> str:
        found = self.gcloud.listed("instances")
        each = ", ".join(f"{name} is {self._status(found, name)}" for name in self.names)
        return f"{each}. Running instances are billed until you stop or delete them with gcloud."

    def _cluster(self, number: int, address: str) -> tuple[str, ...]:
        if len(self.names) == 1:
            return ("JAXDIALOG_CLUSTER=none",)
        if self.expect.startswith("tpu"):
            return ("JAXDIALOG_CLUSTER=tpu",)
        return (
            f"JAXDIALOG_COORDINATOR={address}:{COORDINATOR_PORT}",
            f"JAXDIALOG_PROCESSES={len(self.names)}",
            f"JAXDIALOG_PROCESS_ID={number}",
        )

    @staticmethod
    def _status(found: dict[str, Any], name: str) -> str:
        return found.get(name, {}).get("status", "missing")
