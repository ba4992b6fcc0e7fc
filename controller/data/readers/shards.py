"""Checks that a numbered set of files, such as `train-00001-of-00003`, is whole."""

import collections
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from controller.errors import ConfigError
from controller.support import files

_NUMBERED = re.compile(r"(?P<stem>.*?)(?P<number>\d+)[-_]of[-_](?P<total>\d+)(?P<rest>.*)", re.S)


class _ShardSet(NamedTuple):
    stem: str
    total: int


def require_whole(paths: Sequence[str]) -> None:
    """Raises a ConfigError if a shard is absent from the folders that these files are in."""
    for shard_set, chosen in _by_set(paths).items():
        if absent := next(_absent(shard_set, chosen), None):
            raise ConfigError(
                f"The shard {absent} is missing. Copy or write it again. To do without it, give "
                "the path of one shard by itself, or take the total out of the others' names."
            )


def require_one_total(paths: Sequence[str]) -> None:
    """Refuses a set beside what is left of an earlier one, which had another number of shards."""
    firsts: dict[tuple[str, str], str] = {}
    for shard_set, chosen in _by_set(paths).items():
        for path in chosen:
            first = firsts.setdefault((os.path.dirname(path), shard_set.stem), path)
            if _set_of(_match(first)) != shard_set:
                raise ConfigError(
                    f"{first} and {os.path.basename(path)} are of two sets with one name, so "
                    "their examples may be the same. Remove the older set, or give a pattern for "
                    "each set that you want."
                )


def _by_set(paths: Sequence[str]) -> dict[_ShardSet, list[str]]:
    sets = collections.defaultdict(list)
    for path in paths:
        if match := _NUMBERED.fullmatch(os.path.basename(path)):
            sets[_set_of(match)].append(path)
    return sets


def _absent(shard_set: _ShardSet, chosen: Sequence[str]) -> Iterator[str]:
    """Yields the path of each shard that the folders of `chosen` lack.

    One set may be spread over the folders, or each may have a whole set. Either way, every number
    must be there equally often.
    """
    # An index or an unfinished download does not stand in for its shard.
    endings = {_ending(_match(path)) for path in chosen}
    folders = sorted(set(map(os.path.dirname, chosen)))
    present = {}
    for folder in folders:
        matches = filter(None, map(_NUMBERED.fullmatch, files.list_names(folder)))
        own = (each for each in matches if _set_of(each) == shard_set and _ending(each) in endings)
        present[folder] = {int(match["number"]) for match in own}
    counts = collections.Counter(number for numbers in present.values() for number in numbers)
    first = 1 if shard_set.total in counts and 0 not in counts else 0  # Some count from 1.
    expected = max(counts.values(), default=0)
    model = _match(chosen[0])
    for number in range(first, first + shard_set.total):
        if counts[number] < expected:
            digits = str(number).zfill(len(model["number"]))
            name = model["stem"] + digits + model.string[model.end("number") :]
            folder = next(each for each in folders if number not in present[each])
            yield os.path.join(folder, name)


def _match(path: str) -> re.Match[str]:
    match = _NUMBERED.fullmatch(os.path.basename(path))
    assert match is not None
    return match


def _set_of(match: re.Match[str]) -> _ShardSet:
    """Ignores what follows the total, where Hugging Face puts a hash of each shard."""
    return _ShardSet(match["stem"], int(match["total"]))


def _ending(match: re.Match[str]) -> str:
    return match["rest"].partition(".")[2]
