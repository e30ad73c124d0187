"""Lines and JSON lines from users' files, with errors that name the file and the line."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxdialog.errors import UserError

MAX_LINE = 10_000_000  # characters
TextFile = Path | zipfile.Path


def lines(file: TextFile, encoding: str = "utf-8") -> Iterator[tuple[int, str]]:
    """Each line, blank or not, with its number and without its line ending."""
    try:
        # Bytes that do not decode are let through as surrogates, so that the error can name their line.
        with file.open(
            "r", encoding="utf-8-sig" if encoding == "utf-8" else encoding, errors="surrogateescape"
        ) as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE + 1), ""), 1):
                line = line.removesuffix("\n")
                if len(line) > MAX_LINE:
                    raise UserError(f"{file}, line {number}: longer than the limit of {MAX_LINE:,} characters.")
                if not is_unicode(line) or "\0" in line:
                    raise UserError(f"{file}, line {number}: not UTF-8 text. Save the file as UTF-8.")
                yield number, line
    except FileNotFoundError:
        raise UserError(f"There is no file {file}; check the path.") from None
    except (zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{file} is damaged ({error}); get a new copy.") from None


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def json_lines(file: TextFile, encoding: str = "utf-8") -> Iterator[tuple[int, Any]]:
    for number, line in lines(file, encoding):
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise UserError(f"{file}, line {number}: not JSON ({cause}). Write one JSON value a line.") from None


def strings(value: Any, what: str) -> tuple[str, ...]:
    """A JSON list of texts. `what` starts the message if it is anything else."""
    if not isinstance(value, list | tuple):
        raise UserError(f'{what} must be a list of strings, such as ["Hi!", "Hello."].')
    for place, item in enumerate(value, 1):
        if not isinstance(item, str):
            raise UserError(
                f"{what} must be a list of strings, but item {place} is {repr(item)[:40]}; put it in quotes."
            )
        if not is_unicode(item):
            raise UserError(f"{what} has half of a surrogate pair in item {place}; mend or remove that character.")
    return tuple(value)
