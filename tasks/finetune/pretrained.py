"""Finds a pretrained model by its name or its folder, and loads it through KerasHub."""

import contextlib
import importlib
import importlib.util
import json
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import gin
import keras

import controller
from tasks.finetune import settings

_HUGGING_FACE = "hf://"
# A config that KerasHub does not know gives a KeyError. Hugging Face's errors are OSErrors.
_LOAD_ERRORS = (ValueError, KeyError, OSError, ImportError)


@gin.configurable
class Pretrained:
    """The model to start from. Nothing is loaded until it is needed.

    Args:
      name: A name on Hugging Face, with or without `hf://`, a folder, or a preset of KerasHub's.
      load_weights: False keeps the architecture and the preprocessing, with random weights.
      lora_rank: If it is set, the backbone is frozen, and LoRA adapters of this rank train instead.
    """

    def __init__(
        self, name: str = gin.REQUIRED, load_weights: bool = True, lora_rank: int | None = None
    ) -> None:
        if importlib.util.find_spec("keras_hub") is None:
            raise controller.ConfigError(
                "Fine-tuning needs keras_hub, which is not installed. Install Epicycle's `hub` "
                "extra: pip install '.[hub]' in its checkout."
            )
        self.name = settings.text("Pretrained.name", name)
        self.load_weights = settings.switch("Pretrained.load_weights", load_weights)
        self.lora_rank = settings.whole_number_or_none("Pretrained.lora_rank", lora_rank)

    def classifier(self, kind: str, num_classes: int) -> keras.Model:
        """Returns the backbone under a new head. It gives logits, and does no preprocessing.

        Args:
          kind: "TextClassifier" or "ImageClassifier", as KerasHub names them.
        """
        with self._loading(kind) as (keras_hub, preset):
            classifier = getattr(keras_hub.models, kind).from_preset(
                preset,
                load_weights=self.load_weights,
                num_classes=num_classes,
                activation=None,
                preprocessor=None,
                compile=False,
            )
        classifier.backbone.name = "backbone"  # Solver.freeze then has one name for any model.
        if self.lora_rank:
            self._enable_lora(classifier.backbone)
        return classifier

    def text_preprocessor(self, sequence_length: int) -> keras.Layer:
        """Returns the layer that turns texts into the model's token ids and masks."""
        with self._loading("TextClassifier") as (keras_hub, preset):
            preprocessor = keras_hub.models.TextClassifierPreprocessor.from_preset(preset)
        preprocessor.sequence_length = sequence_length
        return preprocessor

    def image_converter(self) -> keras.Layer | None:
        """Returns the layer that resizes and scales images for the model, if KerasHub has one."""
        with self._loading("ImageClassifier") as (keras_hub, preset):
            preprocessor = keras_hub.models.ImageClassifierPreprocessor.from_preset(preset)
        return preprocessor.image_converter

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Returns one of the files that come with a model in a folder or on Hugging Face."""
        with self._loading("ImageClassifier") as (_, preset):
            path = os.path.join(preset, file_name)
            if preset.startswith(_HUGGING_FACE):
                import huggingface_hub

                repository = preset.removeprefix(_HUGGING_FACE)
                path = huggingface_hub.hf_hub_download(repository, file_name)
            with open(path, encoding="utf-8") as file:
                return json.load(file)

    def _enable_lora(self, backbone: keras.Model) -> None:
        backbone.enable_lora(self.lora_rank)
        if not any(map(is_adapter, backbone.weights)):
            raise controller.ConfigError(
                f"LoRA adapts the queries and values of attention layers, and KerasHub finds none "
                f"in {self.name}. Leave LORA_RANK at None.",
                setting="Pretrained.lora_rank",
            )

    @contextlib.contextmanager
    def _loading(self, kind: str) -> Iterator[tuple[ModuleType, str]]:
        """Gives KerasHub and its name for the model, and explains a failure to load that."""
        keras_hub = _import_keras_hub()
        preset = _preset_for(self.name, keras_hub)
        try:
            yield keras_hub, preset
        except _LOAD_ERRORS as error:
            advice = "MODEL must be a model that KerasHub can convert, with safetensors weights."
            if preset.startswith(_HUGGING_FACE):
                advice += " Check its name, and that this machine can reach Hugging Face."
            raise controller.ConfigError(
                f"KerasHub cannot load {preset} as its {kind}: {str(error).strip()}\n{advice}",
                setting="Pretrained.name",
            ) from error


def is_adapter(variable: keras.Variable) -> bool:
    """Returns whether a variable is one of LoRA's two factors."""
    return variable.name.startswith("lora_")


def _import_keras_hub() -> ModuleType:
    try:
        return importlib.import_module("keras_hub")
    except ImportError as error:
        raise controller.ConfigError(
            f"KerasHub cannot be imported beside Keras {keras.__version__}: {error}. Epicycle's "
            "`hub` extra has versions that work together: pip install '.[hub]' in its checkout."
        ) from error


def _preset_for(name: str, keras_hub: ModuleType) -> str:
    """Returns a model's name as KerasHub takes it. A folder comes before a name on a hub."""
    if "://" in name:
        return name
    folder = os.path.expanduser(name)
    if os.path.isdir(folder):
        return os.path.abspath(folder)
    is_path = name.startswith(("/", ".", "~")) or name.count("/") > 1 or os.path.exists(folder)
    if is_path:
        raise controller.ConfigError(
            f"There is no folder {name!r}. MODEL is the folder that holds a model's config.json, "
            "or a name on Hugging Face, such as 'timm/resnet18.a1_in1k'.",
            setting="Pretrained.name",
        )
    return name if name in keras_hub.models.Backbone.presets else _HUGGING_FACE + name
