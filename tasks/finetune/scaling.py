"""Finds the size and the scaling of the images that a backbone was trained on."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tasks.finetune.pretrained import Pretrained

_USUAL_SIZE = 224


@dataclasses.dataclass(frozen=True)
class Scaling:
    """How a backbone wants its images: `pixels * scale + offset`, for pixels from 0 to 255.

    Attributes:
      size: The side of the images that it was trained on.
      scale, offset: One number for all channels, or one for each.
    """

    size: int
    scale: float | Sequence[float]
    offset: float | Sequence[float]


def scaling_of(pretrained: Pretrained) -> Scaling:
    """Returns the scaling that comes with a model."""
    converter = pretrained.image_converter()
    if converter is None:  # KerasHub converts the weights of Transformers' ViT, but not this.
        return _from_transformers(pretrained.read_json("preprocessor_config.json"))
    return Scaling(
        size=min(converter.image_size or [_USUAL_SIZE]),
        scale=1.0 if converter.scale is None else np.asarray(converter.scale).tolist(),
        offset=0.0 if converter.offset is None else np.asarray(converter.offset).tolist(),
    )


def _from_transformers(config: Mapping[str, Any]) -> Scaling:
    """Reads the settings of one of Transformers' image processors."""
    size = config.get("crop_size") or config.get("size", _USUAL_SIZE)
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
    normalises = config.get("do_normalize", True)
    mean = np.asarray(config.get("image_mean", 0.5) if normalises else 0.0)
    deviation = np.asarray(config.get("image_std", 0.5) if normalises else 1.0)
    return Scaling(
        size=min(filter(None, size.values())) if isinstance(size, Mapping) else size,
        scale=(factor / deviation).tolist(),
        offset=(-mean / deviation).tolist(),
    )
