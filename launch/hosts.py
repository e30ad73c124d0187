"""Runs host.sh on every host, whatever made them."""

import shlex
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from launch.gcloud import Gcloud, GcloudError, call

SCRIPT = Path(__file__).with_name("host.sh").read_text(encoding="utf-8")
_ANSWER = "== jaxdialog ==\n"  # what comes before it is a login's greeting


class State(NamedTuple):
    word: str  # new, running, stopped, lost (the host restarted under the job), or the exit status
    job: str


@dataclass(frozen=True)
class Host:
    gcloud: Gcloud
    name: str
    worker: int | None  # of a slice; None for an instance
    environment: tuple[str, ...]

    def __str__(self) -> str:
        return self.name if self.worker is None else f"worker {self.worker}"

    def _connect(self, verb: str, *words: str) -> list[str]:
        words = (verb, *words, *self.gcloud.connect_flags)
        if self.worker is None:
            return self.gcloud.command(*words)
        return self.gcloud.command("tpus", "tpu-vm", *words, f"--worker={self.worker}")

    def _ssh(self, *words: str, script: str = SCRIPT) -> list[str]:
        return self._connect("ssh", self.name, "--command=" + shlex.join(["bash", "-c", script, "host.sh", *words]))

    def start_commands(self, bundle: Path, job: str, extras: str, script: str = SCRIPT) -> list[list[str]]:
        return [
            self._connect("scp", str(bundle), f"{self.name}:{bundle.name}"),
            self._ssh("start", bundle.name, job, extras, *self.environment, script=script),
        ]

    def ask(self, *words: str) -> str:
        _, found, answer = call(self._ssh(*words)).partition(_ANSWER)
        if not found:
            raise GcloudError(f"{self} gave no answer.")
        return answer


def on_each(hosts: Sequence[Host], action: Callable[[Host], str]) -> list[str]:
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(action, hosts))


def states(hosts: Sequence[Host], after: str = "state") -> list[State]:
    """`after` may also be `halt` or `stop`, which end the job first."""
    # A plain look asks one host alone first, because gcloud's first connection makes and spreads the SSH key.
    first = [hosts[0].ask(after)] if after == "state" else []
    return [State(*answer.split()) for answer in first + on_each(hosts[len(first) :], lambda host: host.ask(after))]


def start(hosts: Sequence[Host], bundle: Path, job: str, extras: str) -> None:
    """No host starts until all have the bundle, since JAX waits only minutes for the last."""
    on_each(hosts, lambda host: call(host.start_commands(bundle, job, extras)[0]))
    on_each(hosts, lambda host: call(host.start_commands(bundle, job, extras)[1]))


def logs(hosts: Sequence[Host], lines: int) -> str:
    """From all hosts, since JAX's process 0 may be any of them. Logs that are the same are shown once."""
    names: dict[str, list[str]] = {}
    for host, text in zip(hosts, on_each(hosts, lambda host: host.ask("logs", str(lines))), strict=True):
        names.setdefault(text.rstrip(), []).append(str(host))
    return "\n".join(f"--- {', '.join(group)}\n{text}" for text, group in names.items())
