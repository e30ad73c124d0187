"""A Cloud TPU slice, requested as a queued resource and requested again when it is preempted."""

import getpass
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxdialog.errors import UserError
from launch.gcloud import Gcloud, call, say
from launch.hosts import Host
from launch.job import Job

# The API's name, the runtime, and how much of a type's number makes one JAX device.
GENERATIONS = {
    "v4": ("v4", "tpu-ubuntu2204-base", 2),
    "v5e": ("v5litepod", "v2-alpha-tpuv5-lite", 1),
    "v5p": ("v5p", "v2-alpha-tpuv5", 2),
    "v6e": ("v6e", "v2-alpha-tpuv6e", 1),
}
_REQUESTS, _NODES = ("tpus", "queued-resources"), ("tpus", "tpu-vm")
_LABEL = "jaxdialog-owner"


class SliceType(NamedTuple):
    name: str
    runtime: str
    devices: int

    @classmethod
    def parse(cls, text: str) -> "SliceType":
        match = re.fullmatch(r"(\w+)-([1-9]\d*)", text.replace("v5litepod", "v5e"))
        if not match or match[1] not in GENERATIONS:
            raise UserError(f"--type must be one of {', '.join(GENERATIONS)} with a size, such as v5e-16, not {text}.")
        name, runtime, per_device = GENERATIONS[match[1]]
        return cls(f"{name}-{match[2]}", runtime, int(match[2]) // per_device)


def check_paths(job: Job) -> None:
    if not (job.flags.get("--workdir") or "").startswith("gs://"):
        raise UserError("A slice's disks are lost with it; give --workdir=gs://BUCKET/FOLDER after --.")
    data, start = job.flags.get("--config.data.path"), job.flags.get("--config.init_from")
    local = [path for path in data.split(",") if not path.strip().startswith("gs://")] if data else []
    if start and re.match(r"[/~.]|runs/", start):  # anything else may be a Hugging Face name
        local.append(start)
    if local:
        raise UserError(f"The slice cannot read {local[0]}; copy it to a bucket and give its gs:// address.")


def _owner() -> str:
    return re.sub(r"[^a-z0-9_-]", "_", getpass.getuser().lower())[:63]


@dataclass
class Slice:
    gcloud: Gcloud
    name: str
    wanted: SliceType | None = None
    create_flags: Sequence[str] = ()
    created: bool = False  # by this process
    _expected: bool = False  # the request should exist, so if it goes, somebody deleted it
    _said: str = ""

    def create_command(self) -> list[str]:
        assert self.wanted
        theirs = [flag.removeprefix("--labels=") for flag in self.create_flags if flag.startswith("--labels=")]
        return self.gcloud.command(
            *(*_REQUESTS, "create", self.name, f"--node-id={self.name}"),
            *(f"--accelerator-type={self.wanted.name}", f"--runtime-version={self.wanted.runtime}"),
            *(flag for flag in self.create_flags if not flag.startswith("--labels=")),
            "--labels=" + ",".join([*theirs, f"{_LABEL}={_owner()}"]),
        )

    def delete_command(self) -> list[str]:
        return self.gcloud.command(*_REQUESTS, "delete", self.name, "--force")

    def worker(self, number: int) -> Host:
        expect = f"tpu:{self.wanted.devices}" if self.wanted else "tpu"
        return Host(self.gcloud, self.name, number, ("JAXDIALOG_CLUSTER=tpu", f"JAXDIALOG_EXPECT={expect}"))

    def hosts(self) -> list[Host]:
        return self._workers(self._node())

    def provide(self) -> list[Host]:
        assert self.wanted
        request = self._own_request()
        if self._expected and (not request or _deleted_by_user(request)):
            raise UserError(f"Somebody deleted the slice {self.name}, so it is not requested again.")
        if not request:
            return self._create()
        if (has := _spec(request).get("acceleratorType")) != self.wanted.name:
            raise UserError(f"The slice {self.name} is a {has}; delete it first, or choose another name.")
        state = request["state"]["state"]
        if state == "FAILED" and self._expected:
            self.delete()
            cause = request["state"].get("failedData", {}).get("error", {}).get("message", "no cause was given")
            raise UserError(f"The request for {self.name} failed: {cause}")
        node = self._node() if state == "ACTIVE" else {}
        if state in ("SUSPENDED", "FAILED") or node.get("state") in ("PREEMPTED", "TERMINATED"):
            say(f"The slice {self.name} is {node.get('state', state)}, and cannot come back.")
            self.delete()
            return self._create()
        self._expected = True
        if (now := node.get("state", state)) != self._said:
            self._said = now
            say(f"The slice {self.name} is {now}.")
        return self._workers(node)

    def delete(self) -> None:
        if self._own_request():
            say(f"Deleting the slice {self.name}.")
            self._expected = False
            call(self.delete_command())

    def summary(self) -> str:
        request, node = self.gcloud.listed(*_REQUESTS).get(self.name), self._node()
        if not request and not node:
            return f"There is no slice {self.name} in {self.gcloud.zone}, so none is billed."
        state = node["state"] if node else request["state"]["state"] if request else ""
        if state in ("SUSPENDED", "FAILED", "PREEMPTED"):
            cost = "is not billed, but may hold quota"
        else:
            cost = "is billed until it is deleted" if node else "will be billed from when it is granted"
        how = shlex.join(["python", "-m", "launch", "delete", f"--tpu={self.name}", *self.gcloud.place])
        return f"The slice {self.name} is {state} and {cost}" + (f": {how}" if _is_ours(request) else ".")

    def _create(self) -> list[Host]:
        say(f"Requesting the slice {self.name}.")
        call(self.create_command())
        self.created = self._expected = True
        return []

    def _own_request(self) -> Any:
        request = self.gcloud.listed(*_REQUESTS).get(self.name)
        if not _is_ours(request) and (request or self._node()):
            raise UserError(
                f"The slice {self.name} was not created by this launcher for {_owner()}, so it is left alone; "
                "choose another name, or manage it with gcloud."
            )
        return request

    def _node(self) -> dict[str, Any]:
        return self.gcloud.listed(*_NODES).get(self.name, {})

    def _workers(self, node: dict[str, Any]) -> list[Host]:
        count = len(node["networkEndpoints"]) if node.get("state") == "READY" else 0
        return [self.worker(number) for number in range(count)]


def _spec(request: Any) -> dict[str, Any]:
    return request.get("tpu", {}).get("nodeSpec", [{}])[0].get("node", {})


def _is_ours(request: Any) -> bool:
    return bool(request) and _spec(request).get("labels", {}).get(_LABEL) == _owner()


def _deleted_by_user(request: Any) -> bool:
    state = request["state"]
    return state["state"] in ("SUSPENDING", "SUSPENDED") and state.get("stateInitiator") == "USER"
