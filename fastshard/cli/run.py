"""Run a training script with fastshard in place of webdataset and of torch's DataLoader."""

from __future__ import annotations

import argparse
import os
import runpy
import sys

from fastshard.cli.output import print_message


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module, as with python -m")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="the script and its arguments")
    parser.set_defaults(is_users_program=True)


def run(args: argparse.Namespace) -> int:
    if not args.program or not (args.is_module or os.path.exists(args.program[0])):
        print_message(f"there is no script {args.program[0]}" if args.program else "name a script to run")
        return 2
    from fastshard.integrations.replacing import replace_both

    replace_both()
    script, sys.argv = args.program[0], list(args.program)
    if args.is_module:
        sys.path[0] = os.getcwd()
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(script))
        runpy.run_path(os.path.abspath(script), run_name="__main__")
    return 0
