"""The options that both benchmark commands take, and their checks."""

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks import environments, photos


def add_shared(parser: argparse.ArgumentParser, fewest_workers: int, deadline: float) -> None:
    add, cache = parser.add_argument, str(environments.CACHE)
    add("--images", type=_photo_folder, metavar="DIR", help="make the data from these JPEGs, not from generated ones")
    add("--workers", type=at_least(fewest_workers, int), default=2, help="worker processes (default: %(default)s)")
    add("--scale", type=at_least(0, float), default=1.0, help="multiplies the samples in an epoch")
    add("--deadline", type=at_least(0, float), default=deadline, help="seconds for a timing (default: %(default)s)")
    add("--data", type=_path, default=cache, metavar="DIR", help="keeps prepared data (default: %(default)s)")
    add("--json", type=_output_file, metavar="FILE", help="also write the results there, with every timing")


def at_least(least: int, kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) >= least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return kind(text)

    return number


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _photo_folder(text: str) -> Path:
    if not photos.find(path := _path(text)):
        raise argparse.ArgumentTypeError(f"no .jpg or .jpeg files under {path}")
    return path


def _output_file(text: str) -> Path:
    if not (path := _path(text)).parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    return path
