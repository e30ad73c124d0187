"""Tables and files of results."""

import contextlib
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from jaxdialog.errors import UserError
from jaxdialog.metrics.paper import COLUMNS
from jaxdialog.storage.files import replacing


def print_table(rows: Sequence[Mapping[str, Any]], label: str | None = None) -> None:
    """The paper's columns."""
    labels = [label] if label else []
    cells = [[*(row[key] for key in labels), *(f"{row[key]:.2f}" for key in COLUMNS)] for row in rows]
    print_cells([*map(str.capitalize, labels), *COLUMNS.values()], cells, bool(label))


def print_cells(titles: Sequence[str], rows: Sequence[Sequence[str]], labelled: bool) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place, title in enumerate(titles):
        table.add_column(title, justify="left" if labelled and place == 0 else "right")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=200).print(table)  # wide, so that a narrow terminal wraps lines rather than cutting digits


def one_line(text: str) -> str:
    """Corpus and model text, with no control characters for a terminal to obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def write_json_line(stream: IO[str], value: Any) -> None:
    stream.write(json.dumps(value, ensure_ascii=False) + "\n")


@contextlib.contextmanager
def output_file(name: str, inputs: Sequence[Path]) -> Iterator[IO[str]]:
    """`-` is standard output. A file appears only when it is complete, and never in place of an input."""
    file = Path(name).expanduser()
    if name == "-":
        yield sys.stdout
    elif file.is_dir() or not file.parent.is_dir():
        raise UserError(f"Cannot write {name}: give --output the name of a file in a folder that exists.")
    elif file.exists() and any(each.exists() and file.samefile(each) for each in inputs):
        raise UserError(f"--output={name} would overwrite a file that this command reads; choose another name.")
    elif name.startswith(("/dev/std", "/dev/fd/")) or (file.exists() and not file.is_file()):  # a pipe or a device
        with file.open("a", encoding="utf-8") as stream:
            yield stream
    else:
        with replacing(file.resolve(), "w") as stream:
            yield stream
