"""Weibo: `post TAB reply` (Gao et al. 2019), or two line-aligned files, …_post and …_response (Shang et al. 2015)."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from jaxdialog.config import DataConfig
from jaxdialog.data.readers.parts import Dropped, Part
from jaxdialog.data.readers.published.chinese import unsegmented
from jaxdialog.data.readers.published.files import pairs, text_files_by_split
from jaxdialog.data.text_files import lines
from jaxdialog.errors import UserError
from jaxdialog.types import Dialogue

_SIDE = re.compile(r"(?<!post)[_.](post|response)(?=(\.txt)?(\.gz)?$)")  # but post_response.txt holds both


def open_corpus(path: Path, config: DataConfig) -> dict[str, Part]:
    return {split: _part(files, config.encoding) for split, files in text_files_by_split(path).items()}


def _part(files: list[Path], encoding: str) -> Part:
    groups = list(dict.fromkeys(map(_with_partner, files)))

    def read(dropped: Dropped) -> Iterator[Dialogue]:
        for first, *second in groups:
            found = _aligned(first, second[0], encoding) if second else pairs(first, encoding, dropped)
            yield from map(Dialogue, map(unsegmented, found))

    return Part([file for group in groups for file in group], read)


def _with_partner(file: Path) -> tuple[Path, ...]:
    if not (side := _SIDE.search(file.name)):
        return (file,)
    before, after = file.name[: side.start(1)], file.name[side.end(1) :]
    both = file.with_name(f"{before}post{after}"), file.with_name(f"{before}response{after}")
    for each in both:
        if not each.is_file():
            raise UserError(f"{file} is one of two line-aligned files. Put the other, {each.name}, beside it.")
    return both


def _aligned(posts: Path, responses: Path, encoding: str) -> Iterator[list[str]]:
    for post, response in itertools.zip_longest(lines(posts, encoding), lines(responses, encoding)):
        if post and response:
            if post[1].strip() or response[1].strip():
                yield [post[1], response[1]]
        elif (extra := post or response)[1].strip():
            longer, shorter = (posts, responses) if post else (responses, posts)
            raise UserError(
                f"{longer}, line {extra[0]}: {shorter.name} has no such line, so the two are not aligned. "
                "Get whole copies of both."
            )
