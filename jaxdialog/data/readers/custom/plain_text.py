"""Plain text: a turn a line, and blank lines between dialogues."""

import itertools
from collections.abc import Iterator

from jaxdialog.data.readers.custom.speakers import Speakers
from jaxdialog.data.text_files import MAX_LINE, TextFile, lines
from jaxdialog.errors import UserError
from jaxdialog.types import Dialogue


def read(file: TextFile, encoding: str, speakers: Speakers) -> Iterator[Dialogue]:
    speakers.refuse_chosen(f"{file}, which is plain text,")
    turns: list[str] = []
    length = 0
    for number, line in itertools.chain(lines(file, encoding), [(0, "")]):
        if line.strip():
            turns.append(line)
            if (length := length + len(line)) > MAX_LINE:
                raise UserError(
                    f"{file}, line {number}: this dialogue is past the limit of {MAX_LINE:,} characters. "
                    "Put a blank line between dialogues."
                )
        elif turns:
            yield Dialogue(tuple(turns))
            turns, length = [], 0
