"""Recognises the names of a dataset's splits, such as `training_set`, `seg_test` and `val2017`."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_SPLIT = re.compile(
    r"(?:(?P<train>train(?:ing|val)?)|(?P<val>val(?:id|idate|idation)?|restval)|(?P<dev>dev(?:elopment)?)"
    r"|(?P<test>test(?:ing)?[ab]?|holdout)|(?P<eval>eval(?:uation)?))(?:set|data|dataset|images|imgs|list)?"
)


def words_of(name: str) -> list[str]:
    """`TrainSet_2017` has the words train, set and 2017."""
    return [word.lower() for word in _WORD.findall(name)]


@functools.lru_cache(4096)
def kind_of(name: str) -> str:
    """Which of train, val, dev, test and eval a name speaks of. Of several, as in `train_test`, it is none."""
    kinds = {str(match.lastgroup) for word in words_of(name) if (match := _SPLIT.fullmatch(word))}
    return "train" if kinds == {"train", "val"} else kinds.pop() if len(kinds) == 1 else ""


def kinds_of(names: Iterable[str]) -> set[str]:
    return set(map(kind_of, names)) - {""}


def split_in(path: str) -> str:
    """The split that a table's file name says, as `val2017` for `captions_val2017.json`, or else its folders."""
    *folders, name = path.split("/")
    for stem in filter(kind_of, name.split(".")):
        return next(part for part in re.split(r"[\W_]+", stem) if kind_of(part))
    return next(filter(kind_of, reversed(folders)), "").removeprefix("split=")
