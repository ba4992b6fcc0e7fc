"""What a task asks of a data set, and how one with no splits of its own is split."""

import abc
import functools
import math

import numpy as np

import controller

_SPLIT_SEED = 0  # Not the experiment's, so that every run is scored on the same examples.
_HELD_OUT_CLASS_SHARE = 0.2


class Images(abc.ABC):
    """A data set, whose splits are sources of (image, class id).

    Attributes:
      shape: An image's height, width and channels. Its values are in [0, 1].
      own_splits: The labelled splits that the data comes in.
      unlabelled_splits: Those that have only images, and so can be predicted but not scored.
      splits_share_classes: Whether they divide the examples, as opposed to the classes.
      splits_may_part_classes: Whether few-shot learning can take them as they are.
      validation_share: How much of each class is held out, if there is no validation split.
    """

    shape: tuple[int, int, int]
    own_splits: tuple[str, ...] = ("train",)
    unlabelled_splits: tuple[str, ...] = ()
    splits_share_classes = True
    splits_may_part_classes = False
    validation_share = 0.2

    @abc.abstractmethod
    def read(self, split: str, *, with_training_ids: bool) -> controller.data.Source:
        """Reads one of `own_splits` or `unlabelled_splits`.

        Args:
          with_training_ids: Whether its classes must be numbered as the training split's are.
        """

    @functools.cached_property
    def training_part(self) -> controller.data.Source:
        """Returns the data's own training split, before anything is held out of it."""
        return self.read("train", with_training_ids=False)

    def num_classes(self) -> int:
        return int(labels_of(self.training_part).max()) + 1

    def eval_splits(self, *, by_class: bool) -> tuple[str, ...]:
        """Returns the splits other than "train" that `by_class`, or else `by_example`, has."""
        has_test = "test" in self._usable_splits(by_class=by_class)
        return ("validation", "test") if has_test else ("validation",)

    def by_example(self, split: str) -> controller.data.Source:
        """Returns a split that has all the classes. Validation comes out of training if need be."""
        own = self._usable_splits(by_class=False)
        if split != "train" and split in (*own, *self.unlabelled_splits):
            return self.read(split, with_training_ids=True)
        if "validation" in own:
            return self.training_part
        share = share_of_each_class(labels_of(self.training_part), self.validation_share)
        is_held_out = controller.data.held_out(self.training_part, share)
        return self.training_part.subset(is_held_out if split == "validation" else ~is_held_out)

    def by_class(self, split: str, at_least: int) -> controller.data.Source:
        """Returns a split that shares no class with the others.

        If validation has to come out of training, it gets `at_least` classes.
        """
        if split in self.unlabelled_splits:
            raise controller.ConfigError(
                f"The {split!r} images have no classes to draw episodes from. Put each class's "
                "images in a folder."
            )
        own = self._usable_splits(by_class=True)
        if split != "train" and split in own:
            return self.read(split, with_training_ids=False)
        if "validation" in own:
            return self.training_part
        labels = labels_of(self.training_part)
        classes = np.random.RandomState(_SPLIT_SEED).permutation(np.unique(labels))
        count = max(at_least, math.ceil(len(classes) * _HELD_OUT_CLASS_SHARE))
        if len(classes) < count + 2:
            raise controller.ConfigError(
                f"The data has {len(classes)} classes: too few to train on some and hold out "
                f"{count} others. Use fewer ways."
            )
        is_chosen = np.isin(labels, classes[:count])
        is_on_record = controller.data.held_out(self.training_part, is_chosen, "class")
        # Examples that were added to those classes since the run began are held out too.
        is_held_out = np.isin(labels, labels[is_on_record])
        return self.training_part.subset(is_held_out if split == "validation" else ~is_held_out)

    def _usable_splits(self, *, by_class: bool) -> tuple[str, ...]:
        usable = self.splits_may_part_classes if by_class else self.splits_share_classes
        return self.own_splits if usable else ("train",)


def labels_of(source: controller.data.Source) -> np.ndarray:
    assert source.labels is not None
    return source.labels


def share_of_each_class(labels: np.ndarray, share: float) -> np.ndarray:
    """Marks `share` of each class, rounded up, but never a class's last example."""
    order = np.random.RandomState(_SPLIT_SEED).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    _, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    rank_in_class = np.arange(len(labels)) - np.repeat(starts, sizes)
    quotas = np.minimum(np.ceil(sizes * share), sizes - 1)
    marked = np.empty(len(labels), bool)
    marked[order] = rank_in_class < np.repeat(quotas, sizes)
    return marked
