"""Panoptic segmentation. Importing this registers its gin names."""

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
