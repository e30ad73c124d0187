"""Flags in, text out. Each command is a file with `add_flags` and `run`, and imports JAX only inside `run`."""

import argparse
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from jaxdialog.cli import chat, compare, decode, evaluate, export, inspect, report, score, selfchat, serve, sweep, train
from jaxdialog.cli.config_files import split_overrides
from jaxdialog.console import show_messages
from jaxdialog.errors import Interrupted, UserError
from jaxdialog.version import __version__

COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (train, inspect, decode, evaluate, score, chat, selfchat, serve, export, sweep, report, compare)
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="jaxdialog", description="Train, decode and evaluate dialogue models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        command.add_flags(
            commands.add_parser(name, help=command.__doc__, description=command.__doc__, allow_abbrev=False)
        )
    rest, overrides = split_overrides(arguments)
    flags = parser.parse_args(rest)
    if overrides and "config" not in flags:
        raise UserError(f"jaxdialog {flags.command} takes no --config.KEY flags; remove them.")
    flags.overrides = overrides
    return flags


def main(arguments: Sequence[str] | None = None) -> int:
    show_messages()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        flags = _parse(sys.argv[1:] if arguments is None else arguments)
        COMMANDS[flags.command].run(flags)
        sys.stdout.flush()
    except UserError as error:
        return _fail(f"Error: {error}", 1)
    except Interrupted as stop:
        return _fail(str(stop), stop.exit_status)
    except KeyboardInterrupt:
        return _fail("Interrupted.", 130)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(f"Error: {place}{error.strerror or error}. Put that right and run the same command.", 1)
    except (MemoryError, RuntimeError) as error:  # JAX's errors are RuntimeErrors
        if isinstance(error, RuntimeError) and not re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
            raise
        return _fail(
            "Error: out of memory. To train, lower train.microbatch_size, raise train.fsdp or take a smaller variant; "
            "to decode, narrow the beam or lower --best_of.",
            1,
        )
    return 0


def _fail(message: str, status: int) -> int:
    print(" ".join(message.splitlines()), file=sys.stderr)
    return status
