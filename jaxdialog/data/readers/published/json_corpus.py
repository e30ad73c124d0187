"""JSON files that hold a whole corpus, often on one line of hundreds of megabytes, read a dialogue at a time."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from jaxdialog.data.cache import cached_folder, sha256
from jaxdialog.data.readers.parts import SPLIT_NAMES, Dropped, Part, part_of, split_named_by
from jaxdialog.data.text_files import MAX_LINE, TextFile, blocks, ending
from jaxdialog.errors import UserError
from jaxdialog.types import Dialogue

_CHUNK = 1 << 20  # characters
_SPACE = re.compile(r"\s*")
_BY_SPLIT = re.compile(rf'\{{\s*"({"|".join(SPLIT_NAMES)})"')
_LIST_OF_DIALOGUES = re.compile(r"\[\s*[\[{\]]")


def is_json(file: TextFile) -> bool:
    return ending(file) in (".json", ".jsonl")


class _Scanner:
    """Walks the outer object and lists. The standard library parses each dialogue."""

    def __init__(self, file: Path, chunks: Iterator[str]) -> None:
        self._file, self._chunks, self._decode = file, chunks, json.JSONDecoder().raw_decode
        self._text, self._at, self._line = "", 0, 1

    def _refill(self) -> bool:
        chunk = next(self._chunks, "")
        self._text, self._at = self._text[self._at :] + chunk, 0
        return bool(chunk)

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _error(self, cause: str) -> UserError:
        return UserError(f"{self._file}, line {self._line}: {cause}. Mend the file, or get a new copy.")

    def _peek(self) -> str:
        while True:
            self._move(cast(re.Match, _SPACE.match(self._text, self._at)).end())
            if self._at < len(self._text) or not self._refill():
                return self._text[self._at : self._at + 1]

    def _take(self, *signs: str) -> str:
        if (sign := self._peek()) not in signs:
            raise self._error(
                f"expected {' or '.join(map(repr, signs))}, but found {repr(sign) if sign else 'the end'}"
            )
        self._at += 1
        return sign

    def _value(self) -> tuple[int, Any]:
        self._peek()
        while True:
            try:
                line, (value, end) = self._line, self._decode(self._text, self._at)
                self._move(end)
                return line, value
            except json.JSONDecodeError as error:  # perhaps only because the rest is still to be read
                offset, too_long = error.pos - self._at, len(self._text) - self._at > MAX_LINE
                if too_long or not self._refill():
                    self._move(self._at + offset)
                    limit = f", or a dialogue longer than the limit of {MAX_LINE:,} characters" * too_long
                    raise self._error(f"not JSON ({error.msg.removesuffix(' at')}){limit}") from None
            except (ValueError, RecursionError) as error:
                raise self._error(f"not JSON ({error})") from None

    def _list(self, split: str) -> Iterator[tuple[str, int, Any]]:
        self._take("[")
        sign = self._take("]") if self._peek() == "]" else ","
        while sign == ",":
            yield split, *self._value()
            sign = self._take(",", "]")

    def items(self) -> Iterator[tuple[str, int, Any]]:
        """(split or "", line, dialogue), from {"train": [dialogue, …], …}, [dialogue, …] or bare dialogues."""
        while self._peek():
            if len(self._text) - self._at < 1000:
                self._refill()
            if _BY_SPLIT.match(self._text, self._at):
                sign = self._take("{")
                while sign != "}":
                    if (key := str(self._value()[1])) not in SPLIT_NAMES:
                        raise self._error(f"the key {key[:40]!r} is not train, valid or test")
                    self._take(":")
                    yield from self._list(SPLIT_NAMES[key])
                    sign = self._take(",", "}")
            elif _LIST_OF_DIALOGUES.match(self._text, self._at):
                yield from self._list("")
            else:
                yield "", *self._value()


def _items(file: Path, encoding: str) -> Iterator[tuple[str, int, Any]]:
    return _Scanner(file, (text for _, text in blocks(file, encoding, _CHUNK))).items()


def _keys(file: Path, encoding: str) -> list[str]:
    """Finding them takes a pass over the file, which a second run is spared."""

    def build(folder: Path) -> None:
        (folder / "keys.json").write_text(json.dumps(sorted({split for split, _, _ in _items(file, encoding)})))

    return json.loads((cached_folder("json-keys", [sha256(file), encoding], build) / "keys.json").read_text())


def parts_of(
    files: Sequence[Path],
    encoding: str,
    from_json: Callable[[Any, str, Dropped], Dialogue],
    from_text: Callable[[TextFile, Dropped], Iterator[Dialogue]],
) -> dict[str, Part]:
    """A JSON file's keys say its splits. Else the name does, if there are several files; else it is train."""

    def split_of(file: Path, key: str) -> str:
        return key or (len(files) > 1 and split_named_by(file)) or "train"

    def part(split: str, files_of_split: list[Path]) -> Part:
        def read(file: Any, dropped: Dropped) -> Iterator[Dialogue]:
            if not is_json(file):
                yield from from_text(file, dropped)
                return
            unkeyed, name = split_of(file, ""), str(file)
            items = ((line, value) for key, line, value in _items(file, encoding) if (key or unkeyed) == split)
            for count, (line, value) in enumerate(items, 1):
                yield from_json(value, f"{name}, line {line}: {split} dialogue {count}", dropped)

        return part_of(files_of_split, read)

    found: dict[str, list[Path]] = {}
    for file in files:
        for split in sorted({split_of(file, key) for key in (_keys(file, encoding) if is_json(file) else [""])}):
            found.setdefault(split, []).append(file)
    if "train" not in found:
        raise UserError(f"There are no train dialogues in {', '.join(map(str, files))}; add the train file.")
    return {split: part(split, each) for split, each in found.items()}
