"""The table of formats. A reader finds a corpus's files and yields its dialogues."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxdialog.data.readers import dailydialog, turn_lists
from jaxdialog.data.text_files import TextFile
from jaxdialog.types import Dialogue


class Reader(NamedTuple):
    locate: Callable[[Path], dict[str, TextFile]]  # by split; a missing split is held out from train
    read: Callable[[TextFile], Iterator[Dialogue]]


READERS = {
    "auto": Reader(turn_lists.locate, turn_lists.read),
    "dailydialog": Reader(dailydialog.locate, dailydialog.read),
}
