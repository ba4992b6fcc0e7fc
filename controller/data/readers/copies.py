"""Finds the image files that are copies of one another, so that a split can keep them together."""

import collections
import hashlib
import os

import numpy as np

from controller.data import source as sources
from controller.support import files


def first_copies(images: sources.Source) -> np.ndarray:
    """Returns for each image of a folder's source the index of the first file with its bytes."""
    paths = [sources.describe(images, index) for index in range(len(images))]
    by_size = collections.defaultdict(list)
    for index, path in enumerate(paths):
        with files.reading(path):
            by_size[os.path.getsize(path)].append(index)
    groups = np.arange(len(paths))
    for indices in by_size.values():
        if len(indices) == 1:  # It has no copy, so it need not be read.
            continue
        first_by_digest: dict[bytes, int] = {}
        for index in indices:
            digest = hashlib.sha256(files.read(paths[index])).digest()
            groups[index] = first_by_digest.setdefault(digest, index)
    return groups
