"""Panoptic quality, by Model Garden's matching of segments."""

import numpy as np

from tasks.panoptic.labels import VOID, PanopticData

_MAX_INSTANCES = 4096

Maps = tuple[np.ndarray, np.ndarray]  # Classes and instances.


class PanopticQuality:
    """Accumulates matched segments over images, and reports PQ for all, things and stuff."""

    def __init__(self, data: PanopticData) -> None:
        # This import takes seconds, which --mode=plan should not wait for.
        from official.vision.evaluation import panoptic_quality

        self._is_thing = np.isin(np.arange(data.num_classes), data.thing_classes)
        # Garden divides by zero where a true void meets a predicted one, so each gets its own id.
        self._true_void, self._predicted_void = data.num_classes, data.num_classes + 1
        categories = data.num_classes + 2
        # Garden multiplies uint32 ids by this. A Python int would let that wrap, from 16 classes.
        offset = np.uint64(categories * _MAX_INSTANCES)
        self._counts = panoptic_quality.PanopticQuality(
            categories, self._true_void, _MAX_INSTANCES, offset
        )

    def add(self, truth: Maps, prediction: Maps) -> None:
        """Matches the segments of one image."""
        self._counts.compare_and_accumulate(
            _for_garden(truth, self._true_void), _for_garden(prediction, self._predicted_void)
        )

    def results(self) -> dict[str, float]:
        """Returns means over the classes that were present or predicted."""
        counts, classes = self._counts, slice(len(self._is_thing))
        denominators = (counts.tp_per_class + (counts.fp_per_class + counts.fn_per_class) / 2)[
            classes
        ]
        by_class = counts.iou_per_class[classes] / np.maximum(denominators, 0.5)
        groups = {"pq": denominators > 0}
        groups |= {
            "pq_things": groups["pq"] & self._is_thing,
            "pq_stuff": groups["pq"] & ~self._is_thing,
        }
        return {
            name: float(by_class[members].mean()) if members.any() else 0.0
            for name, members in groups.items()
        }


def _for_garden(maps: Maps, void: int) -> dict[str, np.ndarray]:
    semantic, instance = maps
    return {
        "category_mask": np.where(semantic == VOID, void, semantic),
        "instance_mask": np.where(semantic == VOID, 0, instance),
    }
