"""Panoptic segmentation. Importing this registers its gin names.

The data is `Scenes` (`scenes`) or `DeepLab2Records` (`records`), in the form that `labels` sets
out. `SegmentationTask` (`task`) puts it through an encoder and decoder (`networks`), and scores the
result by panoptic quality (`quality`). Its subclasses tell instances apart in two ways:

- `PanopticTask` and `VideoPanopticTask` (`center_task`) predict `centers` and offsets to them.
- `MaskTransformerTask` (`mask_task`) predicts a set of masks (`mask_network`, `mask_losses`).
"""

from tasks.panoptic.center_task import PanopticTask, VideoPanopticTask
from tasks.panoptic.mask_task import MaskTransformerTask
from tasks.panoptic.records import DeepLab2Records
from tasks.panoptic.scenes import Scenes
from tasks.panoptic.task import PanopticSetup

__all__ = [
    "DeepLab2Records",
    "MaskTransformerTask",
    "PanopticSetup",
    "PanopticTask",
    "Scenes",
    "VideoPanopticTask",
]
