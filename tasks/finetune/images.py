"""The Task that fine-tunes an image backbone to classify a folder's images."""

import functools
import os
from collections.abc import Sequence

import gin
import keras

import controller
from tasks.finetune import settings
from tasks.finetune.augmentation import Augmentation
from tasks.finetune.image_splits import ImageSplits
from tasks.finetune.pretrained import Pretrained
from tasks.finetune.scaling import Scaling, scaling_of
from tasks.finetune.task import Finetune

_WHITE = 255.0


@gin.configurable
class FinetuneImages(Finetune):
    """Classifies images. The model takes square RGB images, as float32 from 0 to 255.

    Args:
      data_dir: A folder of class folders, or of train/, validation/ and test/ with those inside.
      pretrained: The model to start from.
      image_size: The side that images are resized to. By default, what the model was trained on.
      augmentation: What is done to each training image, if anything.
      freeze_batch_norm: Whether pretrained batch norm layers stay as they are for the whole run.
    """

    def __init__(
        self,
        data_dir: str = gin.REQUIRED,
        pretrained: Pretrained = gin.REQUIRED,
        image_size: int | None = None,
        augmentation: Augmentation | None = None,
        freeze_batch_norm: bool = True,
    ) -> None:
        super().__init__(pretrained)
        if not isinstance(data_dir, str):
            raise controller.ConfigError(
                "Set DATA_DIR to a folder that has a folder of images for each class.",
                setting="FinetuneImages.data_dir",
            )
        self._data_dir = data_dir
        self._image_size = settings.whole_number_or_none("FinetuneImages.image_size", image_size)
        self._augmentation = augmentation
        self._freeze_batch_norm = settings.switch(
            "FinetuneImages.freeze_batch_norm", freeze_batch_norm
        )

    @property
    def class_names(self) -> Sequence[str]:
        return self._splits.class_names

    def build_model(self) -> keras.Model:
        classifier = self.pretrained.classifier("ImageClassifier", len(self.class_names))
        self._require_fitting_size(classifier)
        if self._freeze_batch_norm and self.pretrained.load_weights:
            _freeze_batch_norm(classifier.backbone)
        images = keras.Input([self._size, self._size, 3], name="images")
        scaled = keras.layers.Rescaling(self._scaling.scale, self._scaling.offset)(images)
        return keras.Model(images, classifier(scaled))

    def backbone_of(self, model: keras.Model) -> keras.Model:
        return model.layers[-1].backbone

    def build_inputs(self, split: str, context: controller.InputContext) -> controller.data.Source:
        source = self._splits.source(split)
        if context.training and self._augmentation is not None:
            source = source.map(self._augmentation)
        if source.labels is None:
            return source.map(lambda image, seed: image * _WHITE)
        return source.map(lambda image, label, seed: (image * _WHITE, label))

    @functools.cached_property
    def _scaling(self) -> Scaling:
        return scaling_of(self.pretrained)

    @property
    def _size(self) -> int:
        return self._image_size or self._scaling.size

    @functools.cached_property
    def _splits(self) -> ImageSplits:
        folder = os.path.expanduser(self._data_dir)
        if not os.path.isdir(folder):
            raise controller.ConfigError(
                f"There is no folder {self._data_dir!r}.", setting="FinetuneImages.data_dir"
            )
        return ImageSplits(folder, self._size)

    def _require_fitting_size(self, classifier: keras.Model) -> None:
        """Refuses another size for a backbone that takes only one, as a vision transformer does."""
        wanted = classifier.input_shape[1]
        if wanted not in (None, self._size):
            raise controller.ConfigError(
                f"{self.pretrained.name} takes only images of {wanted} pixels a side. Set "
                f"FinetuneImages.image_size = {wanted}.",
                setting="FinetuneImages.image_size",
            )


def _freeze_batch_norm(layer: keras.Layer) -> None:
    """Freezes the batch norm layers within a layer, so that they use their stored statistics."""
    if isinstance(layer, keras.layers.BatchNormalization):
        layer.trainable = False
        return
    for inner in _layers_in(layer):
        _freeze_batch_norm(inner)


def _layers_in(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layers directly inside a model, or those in the attributes of any other layer."""
    if isinstance(layer, keras.Model):
        return layer.layers
    held = []
    for value in vars(layer).values():
        held += value if isinstance(value, list) else [value]
    return list(dict.fromkeys(part for part in held if isinstance(part, keras.Layer)))
