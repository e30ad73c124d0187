"""What the published readers share: the files of a path, and lines of tab-separated fields."""

import re
from collections.abc import Iterator
from pathlib import Path

from jaxdialog.data.readers.parts import Dropped, files_by_split, is_data
from jaxdialog.data.text_files import TextFile, lines
from jaxdialog.errors import UserError

_HEADER = re.compile(r"(post|query|context|src|source)\W+(reply|response|trg|tgt|target)\W*", re.IGNORECASE)


def refuse_archives(files: list[Path]) -> list[Path]:
    for file in files:
        if re.search(r"\.(zip|tgz|tar|tar\.\w+|rar|7z)$", file.name):
            raise UserError(f"{file} is an archive. Unpack it, and give a folder that holds just its files.")
    return files


def data_files(path: Path) -> list[Path]:
    return sorted(filter(is_data, path.iterdir())) if path.is_dir() else [path]


def text_files_by_split(path: Path) -> dict[str, list[Path]]:
    return {split: refuse_archives(files) for split, files in files_by_split(path).items()}


def rows(file: TextFile, encoding: str) -> Iterator[tuple[int, list[str]]]:
    """The fields of each line that is not blank. Quotation marks are text: no corpus here quotes its fields."""
    return ((number, line.split("\t")) for number, line in lines(file, encoding) if line.strip())


def pairs(file: TextFile, encoding: str, dropped: Dropped) -> Iterator[list[str]]:
    for number, fields in rows(file, encoding):
        if len(fields) != 2 and (len(fields) == 1 or "".join(fields[2:]).strip()):
            raise UserError(
                f"{file}, line {number}: {len(fields) - 1} tabs, where a line is a post, one tab and its reply. "
                "Mend the line, or read another layout with configs/custom.py."
            )
        if number == 1 and all(re.fullmatch('".*"', field) for field in fields[:2]):
            raise UserError(f"{file}, line 1: its fields are in quotes. Save it without, or use configs/custom.py.")
        if number < 10 and _HEADER.fullmatch("\t".join(fields).strip()):
            dropped["header lines"] += 1
        else:
            yield fields[:2]
