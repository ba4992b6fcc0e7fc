"""The order in which a run's changes go to its bucket, so that a crash at any point is safe.

The requests of one stage are made together, and a stage begins only when the last has succeeded:

1. A marker for each new checkpoint, which tells a restart to discard it if it has no manifest.
2. Tensors, curves and all other files.
3. `config.gin`.
4. The manifests, one by one and the oldest first. Each commits its checkpoint.
5. The files that say which checkpoints there are, and a marker for each that is to be pruned.
6. Deletions: the manifests, then the other files, and last the markers.
"""

import collections
import dataclasses
import os
import re
from collections.abc import Collection, Iterable

from controller.support.layout import CHECKPOINT_MARKERS, Name

_CHECKPOINT_FILE = re.compile(
    r"(?P<prefix>.*/ckpt-(?P<step>[0-9]+))"
    r"(?P<ending>\.json|\.saving|\.uploading|\.deleting|\.index[^/]*|\.data-[^/]*|_temp/.*)"
)
_SET_ASIDE = re.compile(rf".*/{Name.DAMAGED}/ckpt-[0-9]+\.[0-9]+/[^/]*")
_MANIFEST = ".json"
_SUMMARIES = (Name.JOURNAL, Name.BEST, Name.LATEST_CHECKPOINT)


@dataclasses.dataclass(frozen=True)
class Stage:
    """Requests that may be made in any order.

    Attributes:
      uploads: The URLs of the files to send.
      markers: Those of empty objects to make.
      deletions: Those of objects to delete.
    """

    uploads: Collection[str] = ()
    markers: Collection[str] = ()
    deletions: Collection[str] = ()


def is_manifest(url: str) -> bool:
    return _ending_of(url) == _MANIFEST


def checkpoint_of_tensors(url: str) -> str | None:
    """Returns the prefix of the checkpoint whose tensors a file holds, or None for other files."""
    ending = _ending_of(url) or ""
    return _prefix_of(url) if ending.startswith(".data-") else None


def finished(local: Collection[str]) -> list[str]:
    """Returns the local files but for drafts, locks and checkpoints that are being changed."""
    busy = {_prefix_of(url) for url in local if _ending_of(url) in CHECKPOINT_MARKERS}
    kept = (url for url in local if not url.endswith((".draft", ".lock")))
    return [url for url in kept if _prefix_of(url) not in busy]


def stages(
    changed: Collection[str], removed: Collection[str], in_bucket: Collection[str]
) -> list[Stage]:
    """Returns the requests that bring the bucket up to date.

    Args:
      changed: The files that the bucket lacks, or has another version of.
      removed: The objects in the bucket that are no longer in the run.
      in_bucket: All the objects in the bucket.
    """
    manifests = sorted(filter(is_manifest, changed), key=_oldest_first)
    configs = [url for url in changed if os.path.basename(url) == Name.CONFIG]
    summaries = [url for url in changed if os.path.basename(url) in _SUMMARIES]
    others = set(changed).difference(manifests, configs, summaries)
    uploading = {f"{_prefix_of(url)}.uploading" for url in manifests}

    deletions = _ready_to_delete(removed, in_bucket)
    old_manifests = set(filter(is_manifest, deletions))
    deleting = {f"{_prefix_of(url)}.deleting" for url in old_manifests}
    markers = (
        {url for url in deletions if _ending_of(url) in CHECKPOINT_MARKERS} | uploading | deleting
    )
    return [
        Stage(markers=uploading.difference(in_bucket)),
        Stage(uploads=others),
        Stage(uploads=configs),
        *(Stage(uploads=[manifest]) for manifest in manifests),
        Stage(uploads=summaries, markers=deleting.difference(in_bucket)),
        Stage(deletions=old_manifests),
        Stage(deletions=deletions - old_manifests - markers),
        Stage(deletions=markers),
    ]


def _ready_to_delete(removed: Collection[str], in_bucket: Iterable[str]) -> set[str]:
    """Returns what may be deleted now. A checkpoint that is only partly removed waits."""
    staying = collections.defaultdict(list)
    for url in in_bucket:
        if url not in removed and _prefix_of(url):
            staying[_prefix_of(url)].append(url)

    def is_ready(url: str) -> bool:
        rest = staying.get(_prefix_of(url), [])
        is_spent_marker = _ending_of(url) in CHECKPOINT_MARKERS and any(map(is_manifest, rest))
        return not rest or is_spent_marker

    return set(filter(is_ready, removed))


def _oldest_first(manifest: str) -> tuple[int, int]:
    """Orders manifests by step. A position in the data, which lies deeper, precedes its step's."""
    match = _match(manifest)
    assert match
    return int(match["step"]), -manifest.count("/")


def _prefix_of(url: str) -> str | None:
    """Returns the prefix of the checkpoint that a file is part of, if there is one."""
    match = _match(url)
    return match["prefix"] if match else None


def _ending_of(url: str) -> str | None:
    match = _match(url)
    return match["ending"] if match else None


def _match(url: str) -> re.Match[str] | None:
    return None if _SET_ASIDE.fullmatch(url) else _CHECKPOINT_FILE.fullmatch(url)
