"""JSON lines, each a list of turns."""

from collections.abc import Iterator
from pathlib import Path

from jaxdialog.data.text_files import TextFile, json_lines, strings
from jaxdialog.errors import UserError
from jaxdialog.types import Dialogue

_SPLIT_NAMES = {"train": ("train",), "valid": ("valid", "validation", "val", "dev"), "test": ("test",)}


def locate(path: Path) -> dict[str, TextFile]:
    if path.is_file():
        return {"train": path}
    if not path.is_dir():
        raise UserError(f"There is no file or folder {path}. Give your dialogues with --config.data.path=PATH.")
    found: dict[str, TextFile] = {}
    for split, names in _SPLIT_NAMES.items():
        files = sorted(file for file in path.iterdir() if file.stem.lower() in names and file.is_file())
        if len(files) > 1:
            raise UserError(f"Both {files[0]} and {files[1]} could be the {split} split; remove or rename one.")
        if files:
            found[split] = files[0]
    if "train" not in found:
        raise UserError(f"{path} has no train.jsonl. Add one, or give a single file with --config.data.path=FILE.")
    return found


def read(file: TextFile) -> Iterator[Dialogue]:
    for number, value in json_lines(file):
        yield Dialogue(strings(value, f"{file}, line {number}: a dialogue"))
