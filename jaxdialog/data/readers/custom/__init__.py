"""Users' own logs."""

from collections.abc import Iterator
from pathlib import Path

from jaxdialog.config import DataConfig
from jaxdialog.data.readers.parts import Dropped, Part, files_by_split, part_of
from jaxdialog.data.text_files import TextFile, json_lines, strings
from jaxdialog.types import Dialogue


def open_corpus(path: Path, config: DataConfig) -> dict[str, Part]:
    def read(file: TextFile, dropped: Dropped) -> Iterator[Dialogue]:
        for number, value in json_lines(file):
            yield Dialogue(strings(value, f"{file}, line {number}: a dialogue"))

    return {split: part_of(files, read) for split, files in files_by_split(path).items()}


READERS = {"auto": open_corpus}
