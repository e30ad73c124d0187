"""Reddit (Zhou et al. 2018): JSON lines with `post` and `response` as lists of tokens, or `src` and `trg` as text."""

from collections.abc import Iterator
from pathlib import Path

from jaxdialog.config import DataConfig
from jaxdialog.data.readers.parts import Dropped, Part, part_of
from jaxdialog.data.readers.published.files import text_files_by_split
from jaxdialog.data.text_files import TextFile, json_lines, strings
from jaxdialog.errors import UserError
from jaxdialog.types import Dialogue

_KEYS = (("post", "response"), ("src", "trg"))


def open_corpus(path: Path, config: DataConfig) -> dict[str, Part]:
    def read(file: TextFile, dropped: Dropped) -> Iterator[Dialogue]:
        for number, record in json_lines(file, config.encoding):
            where = f"{file}, line {number}"
            keys = next((keys for keys in _KEYS if isinstance(record, dict) and all(k in record for k in keys)), None)
            if keys is None:
                raise UserError(
                    f'{where}: not an object with "post" and "response", or with "src" and "trg". '
                    "Mend the line, or read another layout with configs/custom.py."
                )
            yield Dialogue(tuple(_text(record[key], f'{where}: "{key}"') for key in keys))

    return {split: part_of(files, read) for split, files in text_files_by_split(path).items()}


def _text(value: object, what: str) -> str:
    if not isinstance(value, str | list):
        raise UserError(f"{what} must be a string or a list of tokens, not {repr(value)[:40]}. Mend the line.")
    return " ".join(strings([value] if isinstance(value, str) else value, what))
