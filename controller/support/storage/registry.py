"""Finds the storage that serves a URL, and keeps the mirrors that are open."""

import contextlib
import os
from collections.abc import Iterator, Mapping

from controller.support.storage import lease
from controller.support.storage.base import Storage
from controller.support.storage.bucket import Bucket
from controller.support.storage.connections import is_bucket
from controller.support.storage.gfile import TensorFlowFiles
from controller.support.storage.mirror import Mirror

_bucket = Bucket()
_mirrors: dict[str, Mirror] = {}  # By the URL of the run.


def storage_of(url: str) -> Storage:
    if not is_bucket(url):
        return TensorFlowFiles(url)
    return mirror_of(url) or _bucket


def mirror_of(url: str) -> Mirror | None:
    """Returns the mirror of the run that a path is in, if this process holds that run's lease."""
    roots = [root for root in list(_mirrors) if f"{url}/".startswith(f"{root}/")]
    return _mirrors.get(max(roots, key=len)) if roots else None


@contextlib.contextmanager
def leased(
    directory: str, refusals: Mapping[str, Exception], *, follows_others: bool
) -> Iterator[None]:
    """Holds leases on a run in a bucket, and mirrors it. Leaving waits for the upload.

    Args:
      refusals: By the name of each lease, what to raise if a live process holds it.
      follows_others: Whether another process may write to the run meanwhile.
    """
    with contextlib.ExitStack() as cleanup:
        leases = [
            cleanup.enter_context(lease.held(os.path.join(directory, name), refusal))
            for name, refusal in refusals.items()
        ]
        mirror = Mirror(directory, leases, follows_others=follows_others)
        cleanup.callback(_bucket.forget_listing)
        cleanup.callback(mirror.close)
        _mirrors[directory] = mirror
        cleanup.callback(_mirrors.pop, directory)
        yield


os.register_at_fork(after_in_child=_mirrors.clear)
