"""LCCC (Wang et al. 2020): JSON lists of turns, or `post TAB reply`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxdialog.config import DataConfig
from jaxdialog.data.readers.parts import Dropped, Part
from jaxdialog.data.readers.published.chinese import unsegmented
from jaxdialog.data.readers.published.files import data_files, pairs, refuse_archives
from jaxdialog.data.readers.published.json_corpus import parts_of
from jaxdialog.data.text_files import TextFile, strings
from jaxdialog.types import Dialogue


def open_corpus(path: Path, config: DataConfig) -> dict[str, Part]:
    def from_json(value: Any, where: str, dropped: Dropped) -> Dialogue:
        return Dialogue(unsegmented(strings(value, where)))

    def from_text(file: TextFile, dropped: Dropped) -> Iterator[Dialogue]:
        return map(Dialogue, map(unsegmented, pairs(file, config.encoding, dropped)))

    return parts_of(refuse_archives(data_files(path)), config.encoding, from_json, from_text)
