"""Users' own logs: which format a file has, and which splits it holds."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from jaxdialog.config import DataConfig
from jaxdialog.data.readers.custom import json_files, plain_text, tables
from jaxdialog.data.readers.custom.columns import Columns
from jaxdialog.data.readers.custom.speakers import Speakers
from jaxdialog.data.readers.parts import Dropped, Part, files_by_split, split_within
from jaxdialog.data.text_files import blocks, ending, lines
from jaxdialog.errors import UserError
from jaxdialog.types import Dialogue

_Read = Callable[[Speakers], Iterator[Dialogue]]
_ENDINGS = {".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
_NOT_TEXT = (".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".pkl", ".zip", ".tar", ".tgz", ".zst", ".docx", ".pdf")
_HEAD = 50  # lines with text in which a header is looked for
_JSON = re.compile(r"""\s*(\[\s*)*(\[\s*(["'\]]|$)|\{\s*(["'}]|\w+\s*:|$))""")
_CELLS = re.compile(r"\S\t+ *\S|[,;|]\S")  # prose has a space after its commas
_HAN_COMMA = re.compile(r"(?<=[\u3400-\u9fff])[,;]|[,;](?=[\u3400-\u9fff])")  # but Chinese prose has none


def open_corpus(path: Path, config: DataConfig) -> dict[str, Part]:
    columns = Columns(config.columns)
    found: dict[str, list[tuple[Path, _Read]]] = {}
    for split, files in files_by_split(path).items():
        for file in files:
            for inner, read in _open(file, config, columns).items():
                if inner not in ("", split) and file != path and split_within(path, file):
                    raise UserError(
                        f"{file} is named for {split} but holds a {inner} split. Give it alone as data.path."
                    )
                found.setdefault(inner or split, []).append((file, read))
    if "train" not in found:
        raise UserError(f'{path} has no "train" among its splits; add one.')

    def part(readers: list[tuple[Path, _Read]]) -> Part:
        where = readers[0][0] if len(readers) == 1 else f"{readers[0][0]} and the files read with it"

        def read(dropped: Dropped) -> Iterator[Dialogue]:
            speakers = Speakers(config.speaker, dropped)
            for _, read_file in readers:
                yield from read_file(speakers)
            columns.check_all_used(where)
            speakers.check_chosen_spoke(where)

        return Part([file for file, _ in readers], read)

    return {split: part(found[split]) for split in sorted(found, key=lambda split: split != "train")}


def _open(file: Path, config: DataConfig, columns: Columns) -> dict[str, _Read]:
    """By the splits that the file names inside itself, or under "" if it names none."""
    encoding, is_auto = config.encoding, config.format == "auto"
    kind = _recognise(file, encoding) if is_auto else config.format
    if kind == "jsonl":
        return {"": json_files.open_lines(file, encoding, columns).read}
    if kind == "json":
        return {split: records.read for split, records in json_files.open_json(file, encoding, columns).items()}
    if kind != "text":
        head = list(itertools.islice((entry for entry in lines(file, encoding) if entry[1].strip()), _HEAD))
        delimiters = "\t" if config.format == "tsv" else tables.DELIMITERS
        if header := tables.find_header(file, head, delimiters, columns):
            return {"": tables.Table(file, encoding, header, columns).read}
        if kind or (columns.named and head):
            raise tables.no_header(file, head, columns)
        _check_is_prose(file, head, columns)
    if columns.named:
        raise UserError(f"{file} is read as plain text, which has no columns; remove data.columns.")
    return {"": functools.partial(plain_text.read, file, encoding)}


def _recognise(file: Path, encoding: str) -> str:
    """The format that the ending or the first characters say; "" leaves a table or plain text."""
    if ending(file) in _NOT_TEXT:
        raise UserError(f"{file} is not a text file. Unpack it, or save its dialogues as CSV or JSON lines.")
    kind = _ENDINGS.get(ending(file), "")
    if kind in ("", "jsonl"):
        start = next((block for _, block in blocks(file, encoding, 1000) if block.strip()), "")
        first = start.lstrip().partition("\n")[0].strip()
        if first in ("[", "{") or (not kind and _JSON.match(first)):
            return "json"
    return kind


def _check_is_prose(file: Path, head: list[tuple[int, str]], columns: Columns) -> None:
    """Any text can be read as a turn a line, so JSON or a table that was not recognised would pass unnoticed."""
    otherwise = "If each line is a turn, set --config.data.format=text."
    if 2 * sum(bool(_JSON.match(line)) for _, line in head) > len(head):
        raise UserError(f"{file}, line {head[0][0]}: not JSON, though most lines look like it; mend it. {otherwise}")
    if head and all("__eou__" in line for _, line in head):
        raise UserError(f"{file} has DailyDialog's __eou__ between turns; use configs/dailydialog.py. {otherwise}")
    has_no_gaps = len(head) == _HEAD and head[-1][0] - head[0][0] < _HEAD
    cells = re.compile("[,;|\t]") if has_no_gaps else _CELLS
    has_gaps = bool(head) and head[-1][0] - head[0][0] >= len(head)
    texts = [_HAN_COMMA.sub(" ", line) if has_gaps else line for _, line in head]
    if len(head) > 1 and sum(bool(cells.search(text)) for text in texts) >= 0.75 * len(head):
        raise UserError(f"{tables.no_header(file, head, columns)} {otherwise}")


READERS = dict.fromkeys(("auto", "json", "jsonl", "csv", "tsv", "text"), open_corpus)
