"""A text as tokens, which are its UTF-8 bytes, and as windows of those."""

import os

import numpy as np

import controller

VOCABULARY_SIZE = 256
START = ord("\n")  # What comes before a split's first token.
SPLITS = ("train", "validation", "test")
_HELD_OUT_SHARE = 0.05  # For validation, and as much for the test.


def read(path: str | None) -> np.ndarray:
    """Returns a file's tokens, or with no path those of the help text of Python's `pydoc`.

    Every kind of line ending becomes one token.
    """
    if path is None:
        return np.frombuffer(_help_text().encode(), np.uint8)
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            return np.frombuffer(file.read().encode(), np.uint8)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise controller.ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise controller.ConfigError(f"{path} is not UTF-8: {error}. Save it as UTF-8.") from error


def part_of(tokens: np.ndarray, split: str) -> np.ndarray:
    """Returns a split's tokens. Validation and the test are the last two twentieths."""
    held_out = int(len(tokens) * _HELD_OUT_SHARE)
    parts = np.split(tokens, [len(tokens) - 2 * held_out, len(tokens) - held_out])
    return parts[SPLITS.index(split)]


def for_training(tokens: np.ndarray, length: int) -> controller.data.Source:
    """Returns a window at every offset, as a view that takes no memory."""
    windows = np.lib.stride_tricks.sliding_window_view(tokens, length + 1)
    return controller.data.from_arrays(windows[:, :-1], windows[:, 1:])


def for_scoring(tokens: np.ndarray, length: int) -> controller.data.Source:
    """Returns windows that predict each token once. The last one's padding has weight 0."""
    padding = -len(tokens) % length

    def as_windows(values: np.ndarray) -> np.ndarray:
        return np.pad(values, (0, padding)).reshape(-1, length)

    inputs = np.insert(tokens[:-1], 0, START)
    weights = np.ones(len(tokens), np.float32)
    return controller.data.from_arrays(as_windows(inputs), as_windows(tokens), as_windows(weights))


def _help_text() -> str:
    from pydoc_data import topics

    paragraphs = []
    for _, topic in sorted(topics.topics.items()):
        paragraphs += topic.split("\n\n")
    # Each is kept once: topics quote one another, which would put held-out text into training.
    return "\n\n".join(dict.fromkeys(paragraphs))
