"""Reads DeepLab2's TFRecords, with its scale, crop and flip."""

import functools
import os
from collections.abc import Sequence

import gin
import numpy as np
import tensorflow as tf

import controller
from tasks.panoptic import settings
from tasks.panoptic.labels import VOID, Example, PanopticData, as_example

_FILE_PREFIXES = {"train": "train", "validation": "val"}
_IMAGE = "image/encoded"
_LABEL = "image/segmentation/class/encoded"
_PNG_SIGNATURE = b"\x89PNG"


@gin.configurable(denylist=["data_dir"])
class DeepLab2Records(PanopticData):
    """Reads those files in a folder whose names start with "train" and "val".

    Args:
      num_classes: Not counting `ignore_label`.
      thing_classes: The ids of the classes that have instances.
      crop_size: A side, or (height, width). Validation images shrink to fit, and are padded.
      label_divisor: A panoptic label is class x this + instance.
      ignore_label: The class of void pixels.
      scale_range: Each training image is scaled by a factor between these two.
    """

    def __init__(
        self,
        data_dir: str,
        num_classes: int = gin.REQUIRED,
        thing_classes: Sequence[int] = gin.REQUIRED,
        crop_size: int | tuple[int, int] = 129,
        label_divisor: int = 1000,
        ignore_label: int = 255,
        scale_range: tuple[float, float] = (0.5, 2.0),
    ) -> None:
        ids = range(settings.positive("DeepLab2Records.num_classes", num_classes))
        is_sequence = isinstance(thing_classes, Sequence)
        if not (is_sequence and all(thing in ids for thing in thing_classes)):
            raise controller.ConfigError(
                f"thing_classes must be class ids below num_classes, not {thing_classes!r}.",
                setting="DeepLab2Records.thing_classes",
            )
        self.num_classes = num_classes
        self.thing_classes = thing_classes
        self._folder = os.path.expanduser(data_dir)
        self._crop = np.array(settings.pair("DeepLab2Records.crop_size", crop_size), np.int32)
        self._divisor = settings.positive("DeepLab2Records.label_divisor", label_divisor)
        self._ignore_label = ignore_label
        self._scale_range = settings.pair("DeepLab2Records.scale_range", scale_range, whole=False)

    def source(self, split: str, frames: int) -> controller.data.Source:
        prefix = _FILE_PREFIXES[split]
        if self._folder.startswith("s3://"):
            raise controller.ConfigError(
                f"DeepLab2Records cannot list {self._folder}. Copy the records to a local folder.",
                setting="PanopticSetup.data_dir",
            )
        names = tf.io.gfile.listdir(self._folder) if tf.io.gfile.isdir(self._folder) else []
        paths = [
            os.path.join(self._folder, name)
            for name in sorted(names)
            if name.startswith(prefix) and "record" in name.lower()
        ]
        if not paths:
            raise controller.ConfigError(
                f"There is no file named {prefix}*.tfrecord in {self._folder}.",
                setting="PanopticSetup.data_dir",
            )
        parse = functools.partial(self._parse, frames, split == "train")
        return controller.data.from_tfrecords(paths).map(parse)

    def _parse(self, frames: int, training: bool, record: tf.Tensor, seed: tf.Tensor) -> Example:
        images, panoptic = self._read_frames(record, frames)
        images, panoptic = self._to_crop_size(images, panoptic, seed if training else None)
        semantic = self._semantic_map(panoptic)
        return as_example(images, semantic, self._instance_map(panoptic, semantic))

    def _read_frames(self, record: tf.Tensor, frames: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a record's images and panoptic labels, with a leading axis of frames."""
        keys = [frame + key for frame in ("", "prev_", "next_") for key in (_IMAGE, _LABEL)]
        optional_bytes = tf.io.FixedLenFeature([], tf.string, default_value="")
        found = tf.io.parse_single_example(record, dict.fromkeys(keys, optional_bytes))
        has_previous = found[f"prev_{_IMAGE}"] != ""
        other_image = tf.where(has_previous, found[f"prev_{_IMAGE}"], found[f"next_{_IMAGE}"])
        other_label = tf.where(has_previous, found[f"prev_{_LABEL}"], found[f"next_{_LABEL}"])

        decoded = [self._decode(found[_IMAGE], found[_LABEL], "image")]
        if frames > 1:
            decoded.append(self._decode(other_image, other_label, "prev_image or next_image"))
        images, labels = zip(*decoded, strict=True)
        return tf.stack(images), tf.stack(labels)

    def _semantic_map(self, panoptic: tf.Tensor) -> tf.Tensor:
        is_ignored = panoptic // self._divisor == self._ignore_label
        semantic = tf.where(is_ignored, VOID, panoptic // self._divisor)
        complaint = "a class is beyond DeepLab2Records.num_classes"
        check = tf.debugging.assert_less(semantic, self.num_classes, complaint)
        with tf.control_dependencies([check]):
            return tf.identity(semantic)

    def _instance_map(self, panoptic: tf.Tensor, semantic: tf.Tensor) -> tf.Tensor:
        """Numbers the things from 1, in the order in which they first appear."""
        is_instance = self.is_thing(semantic) & (panoptic % self._divisor > 0)
        ids = tf.reshape(tf.where(is_instance, panoptic, -1), [-1])
        ids = tf.concat([[-1], ids], axis=0)  # The leading -1 claims the number 0.
        return tf.reshape(tf.unique(ids).idx[1:], semantic.shape)

    def _decode(self, image: tf.Tensor, label: tf.Tensor, name: str) -> tuple[tf.Tensor, tf.Tensor]:
        """Decodes one frame. Its label is a PNG of classes, or raw panoptic labels."""
        is_whole = (image != "") & (label != "")
        with tf.control_dependencies([tf.Assert(is_whole, [f"it has no labelled {name}"])]):
            pixels = tf.io.decode_image(image, channels=3, expand_animations=False)
        panoptic = tf.cond(
            tf.strings.substr(label, 0, len(_PNG_SIGNATURE)) == _PNG_SIGNATURE,
            lambda: tf.cast(tf.reshape(tf.io.decode_png(label, 1), [-1]), tf.int32) * self._divisor,
            lambda: tf.io.decode_raw(label, tf.int32),
        )
        return tf.cast(pixels, tf.float32) / 255, tf.reshape(panoptic, tf.shape(pixels)[:2])

    def _to_crop_size(
        self, images: tf.Tensor, panoptic: tf.Tensor, seed: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Scales, crops and pads the frames to the crop size.

        With a seed, the scale, the place and a flip are random, and the same for both frames.
        """
        size = tf.cast(tf.shape(images)[1:3], tf.float32)
        if seed is None:
            scale = tf.minimum(tf.reduce_min(self._crop / size), 1)
            place = tf.zeros(2)
        else:
            draws = tf.random.stateless_uniform([4], seed)
            low, high = self._scale_range
            scale = low + draws[0] * (high - low)
            place = draws[1:3]
        scaled = tf.maximum(tf.cast(tf.round(size * scale), tf.int32), 1)
        slack = tf.cast(tf.maximum(scaled - self._crop, 0) + 1, tf.float32)
        top, left = tf.unstack(tf.cast(place * slack, tf.int32))
        height, width = self._crop
        shortfall = tf.maximum(self._crop - scaled, 0)

        def fit(maps: tf.Tensor, method: str, padding: float) -> tf.Tensor:
            resized = tf.image.resize(maps, scaled, method)
            cropped = resized[:, top : top + height, left : left + width]
            paddings = [[0, 0], [0, shortfall[0]], [0, shortfall[1]], [0, 0]]
            padded = tf.pad(cropped, paddings, constant_values=padding)
            if seed is not None:
                padded = tf.where(draws[3] < 0.5, padded[:, :, ::-1], padded)
            return tf.ensure_shape(padded, [maps.shape[0], height, width, maps.shape[-1]])

        void = self._ignore_label * self._divisor
        images = fit(images, "bilinear", padding=0.5)
        panoptic = fit(panoptic[..., None], "nearest", padding=void)[..., 0]
        return images, panoptic
