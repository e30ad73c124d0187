"""Douban: Restoration-200K (Pan et al. 2019), which the paper uses, and the corpus of Wu et al. (2017)."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxdialog.config import DataConfig
from jaxdialog.data.readers.parts import Dropped, Part, part_of
from jaxdialog.data.readers.published.chinese import unsegmented
from jaxdialog.data.readers.published.files import rows, text_files_by_split
from jaxdialog.data.text_files import TextFile
from jaxdialog.errors import UserError
from jaxdialog.types import Dialogue

_LABELS = ("0", "1")
_LINES_TO_TELL = 1000


class _Layout(NamedTuple):
    fits: Callable[[list[str]], bool]
    wording: str


def _is_restoration(fields: list[str]) -> bool:
    # Editors strip the tab that ends a line with label 0.
    return len(fields) >= 7 and fields[6].strip() in _LABELS and not "".join(fields[8:]).strip()


def _is_wu(fields: list[str]) -> bool:
    return len(fields) >= 3 and fields[0].strip() in _LABELS


LAYOUTS = {
    "douban_restoration": _Layout(_is_restoration, "Restoration-200K's six turns, 0 or 1, and a rewritten turn"),
    "douban_wu": _Layout(_is_wu, "Wu et al.'s 0 or 1, turns and a reply"),
}


def open_corpus(path: Path, config: DataConfig) -> dict[str, Part]:
    splits = text_files_by_split(path)
    name = config.format
    if name not in LAYOUTS:
        name = _recognise([file for files in splits.values() for file in files], config.encoding)

    def read(file: TextFile, dropped: Dropped) -> Iterator[Dialogue]:
        for number, fields in rows(file, config.encoding):
            if not LAYOUTS[name].fits(fields):
                raise _wrong_line(file, number, fields, LAYOUTS[name].wording)
            if name == "douban_restoration":
                yield Dialogue(unsegmented(fields[:6]))
            elif fields[0].strip() == "1":
                yield Dialogue(unsegmented(fields[1:]))
            else:
                dropped["lines with label 0, which marks a wrong reply"] += 1

    return {split: part_of(files, read) for split, files in splits.items()}


def _wrong_line(file: TextFile, number: int, fields: list[str], expected: str) -> UserError:
    labels = ", ".join(f"field {place} is {fields[place - 1][:12]!r}" for place in (1, 7) if place <= len(fields))
    return UserError(
        f"{file}, line {number}: its {len(fields)} tab-separated field(s) are not {expected} ({labels}). "
        "Mend the line, or read another layout with configs/custom.py."
    )


def _recognise(files: list[Path], encoding: str) -> str:
    """A turn can be just "1", so one line may fit both layouts: the files decide as a whole."""
    found: dict[str, Path] = {}
    for file in files:
        start = list(itertools.islice(rows(file, encoding), _LINES_TO_TELL))
        fitting = {name: sum(layout.fits(fields) for _, fields in start) for name, layout in LAYOUTS.items()}
        if start and not any(fitting.values()):
            raise _wrong_line(file, *start[0], ", nor ".join(layout.wording for layout in LAYOUTS.values()))
        if len(set(fitting.values())) > 1:
            found.setdefault(max(fitting, key=fitting.__getitem__), file)
    if len(found) > 1:
        raise UserError(
            f"{found['douban_restoration']} is Restoration-200K but {found['douban_wu']} is Wu et al.'s corpus. "
            "Keep each in a folder of its own."
        )
    if not found:
        raise UserError(
            f"{files[0]} is empty, or fits both Douban layouts. "
            f"Say which with --config.data.format={' or '.join(LAYOUTS)}."
        )
    return next(iter(found))
