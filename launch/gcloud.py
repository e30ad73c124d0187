"""Every call of gcloud goes through here."""

import json
import shlex
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

from jaxdialog.errors import UserError

TIMEOUT = 900  # seconds; deleting a slice takes minutes


class GcloudError(UserError):
    """A call failed. The next one may not: networks drop, and hosts are taken away."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Gcloud:
    zone: str
    project: str | None
    connect_flags: tuple[str, ...] = ()  # for ssh and scp

    @property
    def place(self) -> list[str]:
        return [f"--zone={self.zone}", *([f"--project={self.project}"] if self.project else [])]

    def command(self, *words: str) -> list[str]:
        return ["gcloud", "compute", *words, *self.place, "--quiet"]

    def listed(self, *kind: str) -> dict[str, Any]:
        """The zone's resources by name. Unlike `describe`, this tells a missing one from a failed call."""
        command = self.command(*kind, "list", "--format=json")
        if kind == ("instances",):
            command = [word.replace("--zone=", "--zones=") for word in command]
        return {item["name"].rpartition("/")[2]: item for item in json.loads(call(command))}


def call(command: list[str]) -> str:
    what = shlex.join(word for word in command if not word.startswith("--"))
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT, check=False)
    except FileNotFoundError:
        raise UserError("gcloud is not on PATH; install the Google Cloud CLI and run `gcloud auth login`.") from None
    except subprocess.TimeoutExpired:
        raise GcloudError(f"`{what}` gave no answer in {TIMEOUT} s.") from None
    if done.returncode:
        cause = " ".join(done.stderr.decode(errors="replace").split())[-600:]
        raise GcloudError(f"`{what}` failed with status {done.returncode}: {cause}")
    return done.stdout.decode(errors="replace")
