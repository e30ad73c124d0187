"""What a reader returns, and how the files of a folder are sorted into splits."""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxdialog.console import log
from jaxdialog.data.text_files import TextFile
from jaxdialog.errors import UserError
from jaxdialog.types import Dialogue

Dropped = Counter[str]  # what a reader leaves out, by a plural description such as "lines with label 0"
SPLIT_NAMES = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("valid", "validation", "val", "dev"), "valid"
)


class Part(NamedTuple):
    """One split of a corpus. `read` is called several times, and gives the same dialogues each time."""

    files: Sequence[TextFile]  # every file that `read` opens: their contents are the cache's key
    read: Callable[[Dropped], Iterator[Dialogue]]


def part_of(files: Sequence[TextFile], read_file: Callable[[TextFile, Dropped], Iterator[Dialogue]]) -> Part:
    return Part(files, lambda dropped: itertools.chain.from_iterable(read_file(file, dropped) for file in files))


def split_named_by(file: Path) -> str | None:
    """For train.jsonl, trainset.txt, logs_dev.csv.gz, weibo_src_tgt_utf8.train and the like."""
    words = (word.removesuffix("set") for word in re.findall("[a-z]+", file.name.lower()))
    splits = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None


def is_data(file: Path) -> bool:
    """Not hidden, and not a corpus's paperwork."""
    return file.is_file() and not re.match(r"\.|~\$|(readme|licen[cs]e|copying)\b", file.name, re.IGNORECASE)


def files_by_split(path: Path) -> dict[str, list[Path]]:
    """A file is all train. In a folder, names say the splits; if none does, every file is train."""
    if path.is_file():
        return {"train": [path]}
    if not path.is_dir():
        raise UserError(f"There is no file or folder {path}. Give your dialogues with --config.data.path=PATH.")
    found: dict[str, list[Path]] = {}
    for file in sorted(filter(is_data, path.iterdir())):
        found.setdefault(split_named_by(file) or "", []).append(file)
    unnamed = found.pop("", [])
    if found and unnamed:
        log.info("Not reading %s in %s: the name says no split.", ", ".join(file.name for file in unnamed), path)
    found = found or ({"train": unnamed} if unnamed else {})
    if "train" not in found:
        raise UserError(f"{path} has no file with train in its name. Add one, or give a single file as data.path.")
    return found
