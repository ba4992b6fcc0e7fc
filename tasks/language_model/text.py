"""A text as tokens, which are its UTF-8 bytes, and as windows of those."""

import os

import numpy as np

import controller

VOCABULARY_SIZE = 256
START = ord("\n")  # What comes before a split's first token.
SPLITS = ("train", "validation", "test")
_HELD_OUT_SHARE = 0.05  # For validation, and as much for the test.


def read(path: str | None) -> np.ndarray:
    """Every kind of line ending becomes one token. None is the help text of Python's `pydoc`."""
    if path is None:
        from pydoc_data import topics

        # Its topics quote one another, which would put held-out text into training.
        parts = (part for _, topic in sorted(topics.topics.items()) for part in topic.split("\n\n"))
        return np.frombuffer("\n\n".join(dict.fromkeys(parts)).encode(), np.uint8)
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            return np.frombuffer(file.read().encode(), np.uint8)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise controller.ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise controller.ConfigError(f"{path} is not UTF-8: {error}. Save it as UTF-8.") from error


def part_of(tokens: np.ndarray, split: str) -> np.ndarray:
    """Validation and the test are the last two twentieths."""
    held = int(len(tokens) * _HELD_OUT_SHARE)
    return np.split(tokens, [len(tokens) - 2 * held, len(tokens) - held])[SPLITS.index(split)]


def for_training(tokens: np.ndarray, length: int) -> controller.data.Source:
    """A window at every offset, as a view that takes no memory."""
    windows = np.lib.stride_tricks.sliding_window_view(tokens, length + 1)
    return controller.data.from_arrays(windows[:, :-1], windows[:, 1:])


def for_scoring(tokens: np.ndarray, length: int) -> controller.data.Source:
    """Each token is predicted once. The last window's padding has weight 0."""
    padding = -len(tokens) % length
    inputs = np.insert(tokens[:-1], 0, START)
    arrays = inputs, tokens, np.ones(len(tokens), np.float32)
    return controller.data.from_arrays(
        *(np.pad(a, (0, padding)).reshape(-1, length) for a in arrays)
    )
