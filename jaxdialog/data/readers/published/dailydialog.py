"""DailyDialog (Li et al. 2017): a dialogue a line, with `__eou__` after every turn."""

from collections.abc import Iterator
from pathlib import Path

from jaxdialog.config import DataConfig
from jaxdialog.data.readers.parts import Part, part_of
from jaxdialog.data.readers.published.archives import opened_zip
from jaxdialog.data.text_files import TextFile, lines
from jaxdialog.errors import UserError
from jaxdialog.types import Dialogue

SEPARATOR = "__eou__"
_RELEASE = "ijcnlp_dailydialog"
_RELEASE_NAMES = {"train": "train", "valid": "validation", "test": "test"}


def open_corpus(path: Path, config: DataConfig) -> dict[str, Part]:
    """Takes the release's zip, the three zips inside it, or their unpacked contents."""
    roots: list[TextFile] = [opened_zip(path) if path.is_file() else path]
    if (path / f"{_RELEASE}.zip").is_file():
        roots.append(opened_zip(path / f"{_RELEASE}.zip"))
    roots += [root / _RELEASE for root in roots]
    found = {}
    for split, name in _RELEASE_NAMES.items():
        file = next((file for root in roots for file in _places(root, name) if file.exists()), None)
        if file is None:
            raise UserError(
                f"{path} has neither {name}.zip nor {name}/dialogues_{name}.txt. Give the folder that holds "
                "DailyDialog's train.zip, validation.zip and test.zip with --config.data.path=FOLDER."
            )
        found[split] = part_of([file], lambda file, dropped: _read(file, config.encoding))
    return found


def _places(root: TextFile, name: str) -> Iterator[TextFile]:
    text = f"dialogues_{name}.txt"
    yield root / name / text
    yield root / name / name / text  # unpacked into a folder named after the zip
    yield root / text
    if (root / f"{name}.zip").exists():
        yield opened_zip(root / f"{name}.zip") / name / text


def _read(file: TextFile, encoding: str) -> Iterator[Dialogue]:
    for number, line in lines(file, encoding):
        if SEPARATOR in line:
            yield Dialogue(tuple(line.rstrip().removesuffix(SEPARATOR).split(SEPARATOR)))
        elif line.strip():
            raise UserError(
                f"{file}, line {number}: no {SEPARATOR}, so this is not DailyDialog; try configs/custom.py."
            )
