"""Reply to every context in a file of JSON lines, or in a split of the run's own data."""

import argparse
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxdialog.cli import flags as shared_flags
from jaxdialog.cli.output import output_file, write_json_line
from jaxdialog.console import progress_bar
from jaxdialog.data.text_files import json_lines, strings
from jaxdialog.decoding.options import Options
from jaxdialog.errors import UserError
from jaxdialog.types import SPLITS, Dialogue

Request = tuple[dict[str, Any], Dialogue]


def add_flags(parser: argparse.ArgumentParser) -> None:
    shared_flags.add_model(parser)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--input", metavar="FILE", help='JSON lines: {"context": [turns], "persona": [sentences]}; - is standard input'
    )
    source.add_argument("--split", choices=SPLITS, help="decode this split and print its metric table")
    parser.add_argument("--output", metavar="FILE", help="default: standard output with --input, nowhere with --split")
    parser.add_argument("--decoder", default="greedy", help=f"{shared_flags.DECODERS_HELP} (default: greedy)")
    shared_flags.add_decoding(parser)
    shared_flags.add_data(parser)
    shared_flags.add_json(parser)


def run(flags: argparse.Namespace) -> None:
    options = shared_flags.decoding_options(flags, flags.decoder)
    if flags.split:
        from jaxdialog.cli import split_report

        split_report.run(flags, [options], with_perplexity=False)
    elif flags.config or flags.overrides or flags.turns or flags.json:
        raise UserError("--config, --turns and --json go with --split; leave them out with --input.")
    else:
        _decode_file(flags, options)


def _requests(file: Path) -> Iterator[Request]:
    for number, record in json_lines(file):
        place = f"{file}, line {number}"
        if not isinstance(record, dict) or "context" not in record:
            raise UserError(f'{place}: no "context". Write each line as {{"context": ["Hi!", "Hello."]}}.')
        turns = strings(record["context"], f'{place}: "context"')
        persona = strings(record.get("persona") or [], f'{place}: "persona"')
        if not any(map(str.strip, persona + turns)):
            raise UserError(f'{place}: "context" is empty; give at least one turn to reply to.')
        yield record, Dialogue(turns, persona)


def _decode_file(flags: argparse.Namespace, options: Options) -> None:
    file = shared_flags.path("/dev/stdin" if flags.input == "-" else flags.input)
    # Every line is checked before any is decoded. A file is read twice for that; a pipe has to be held.
    held = None if file.is_file() and flags.input != "-" else list(_requests(file))
    total = sum(1 for _ in _requests(file)) if held is None else len(held)
    if not total:
        raise UserError(f"{file} is empty; give a context a line.")
    requests: Iterable[Request] = _requests(file) if held is None else held

    with output_file(flags, [file]) as stream:
        from jaxdialog import loading, runtime
        from jaxdialog.responder import Responder

        runtime.tune_process()
        responder = Responder(loading.load_model(flags.model, flags.checkpoint, flags.dtype))
        records, contexts = itertools.tee(requests)
        with progress_bar("Decoding", total) as update:
            ranked = responder.respond((context for _, context in contexts), options, lambda: update(advance=1))
            for (best, *_), (record, _) in zip(ranked, records, strict=True):
                write_json_line(stream, record | {"response": best.text, "score": best.score})
