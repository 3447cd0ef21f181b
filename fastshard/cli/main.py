"""Parses the command line, and turns a user's mistake into one line.

A command's module has `add_arguments(parser)` and `run(args)`, and its docstring's first line is its help. All are
imported for `--help`, so they import the library inside their functions.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from fastshard import __version__
from fastshard.cli.output import error_text, print_message, printable
from fastshard.errors import WorkerError

COMMANDS = ("pack", "info", "ls", "cat", "verify", "index", "show", "bench", "run")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))  # it may quote a file's name


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fastshard", description="Make, inspect and time WebDataset tar shards.")
    parser.add_argument("--version", action="version", version=f"fastshard {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"fastshard.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    if getattr(args, "is_users_program", False):  # whose errors and warnings are its own
        return args.run(args)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a key need not fit the locale
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_message(f"warning: {message}")
            status = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # As in `ls | head`. Python flushes once more at exit, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        print_message("interrupted")
        return 128 + signal.SIGINT
    except (ValueError, OSError, ImportError, WorkerError) as error:
        print_message(error_text(error))
        return 1
