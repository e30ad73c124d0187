"""What each host is sent: this checkout, the config file, and the arguments as data that no shell parses."""

import hashlib
import io
import os
import re
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxdialog.config import Config, parse_value
from jaxdialog.errors import UserError

CHECKOUT = Path(__file__).resolve().parents[1]
SENT = ("pyproject.toml", "README.md", "LICENSE", "jaxdialog", "configs", "launch/host.sh")
REMOTE = "jaxdialog-job/code"  # where host.sh unpacks them, below the home folder


@dataclass(frozen=True)
class Job:
    flags: dict[str, str | None]  # of `jaxdialog train`
    environment: tuple[str, ...]  # NAME=VALUE
    own_config: Path | None  # one outside configs/

    @classmethod
    def parse(cls, arguments: Sequence[str], environment: Sequence[str]) -> "Job":
        """Refuses what can be known to be wrong now, since a slice may take hours to come."""
        flags = _flags(arguments)
        keys = {name.removeprefix("--config."): text or "" for name, text in flags.items() if "." in name}
        Config().replace({key: parse_value(key, text) for key, text in keys.items()})
        if not all(re.match(r"[A-Za-z_][A-Za-z0-9_]*=", setting) for setting in environment):
            raise UserError("--env takes NAME=VALUE.")
        if not (config := flags.get("--config")):
            raise UserError("Give the arguments of training after --, such as: -- --config=configs/demo.py --workdir=…")
        match = re.fullmatch(r"(.*)(:[\w.-]*)", config)
        file, variant = _find(match[1] if match else config), match[2] if match else ""
        shipped = file.parent == CHECKOUT / "configs"
        flags["--config"] = f"{REMOTE}/{'configs' if shipped else 'own_config'}/{file.name}{variant}"
        return cls(flags, tuple(environment), None if shipped else file)

    @property
    def arguments(self) -> list[str]:
        return [name if value is None else f"{name}={value}" for name, value in self.flags.items()]

    @property
    def id(self) -> str:
        """Leaves the code out, so that the same command finds its job again after an edit."""
        return hashlib.sha256(_joined(sorted(self.arguments))).hexdigest()[:12]

    def pack(self, path: Path) -> None:
        with tarfile.open(path, "w:gz", compresslevel=1, dereference=True) as bundle:
            for name in SENT:
                bundle.add(CHECKOUT / name, name, filter=_unless_hidden)
            if self.own_config:
                bundle.add(self.own_config, f"own_config/{self.own_config.name}")
            for name, data in (("arguments", _joined(self.arguments)), ("environment", _joined(self.environment))):
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                bundle.addfile(entry, io.BytesIO(data))
        path.chmod(0o600)  # the environment may hold a token


def _flags(arguments: Sequence[str]) -> dict[str, str | None]:
    flags: dict[str, str | None] = {}
    remaining = iter(arguments)
    for argument in remaining:
        name, has_value, value = argument.partition("=")
        if argument == "--json":
            flags[name] = None
            continue
        if name not in ("--config", "--workdir") and not name.startswith("--config."):
            raise UserError(f"Training has no flag {name}; the launcher's own flags go before --.")
        if not has_value and (value := next(remaining, "--")).startswith("--"):
            raise UserError(f"{name} has no value; write {name}=VALUE.")
        flags[name] = value
    return flags


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    shipped = CHECKOUT / "configs" / f"{path.stem}.py"
    if path.is_file():
        return path.resolve()
    if shipped.is_file() and path.parent in (Path(), Path("configs")):
        return shipped
    raise UserError(f"There is no config file {name}; give one on this machine, and it is sent to the hosts.")


def _joined(words: Sequence[str]) -> bytes:
    return b"".join(os.fsencode(word) + b"\0" for word in words)


def _unless_hidden(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if Path(entry.name).name.startswith((".", "__pycache__")) else entry
