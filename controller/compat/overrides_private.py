"""The private APIs that a model's own `fit`, `evaluate` and `predict` need: Keras's, KerasHub's."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import keras
from tf_keras.src.engine import training

from controller.types import Layer, Model

# The keyword with which both libraries' `fit` has `evaluate` score the validation data.
USES_VALIDATION_DATA = "_use_cached_eval_dataset"

_PIPELINE_MODULE = "keras_hub.src.utils.pipeline_model"
_BYTE_PAIR_MODULE = "keras_hub.src.tokenizers.byte_pair_tokenizer"
_CHOOSES_GRAIN = "_grain_can_carry_preprocessing"


def logs_as_list(model: Model, logs: Mapping[str, Any]) -> Any:
    """Returns the logs as `evaluate` does without `return_dict`: a list, or a lone loss."""
    if isinstance(model, keras.Model):
        return model._flatten_metrics_in_order(logs)
    return training.flatten_metrics_in_order(logs, model.metrics_names)


def pipeline_class_of(model: Model) -> type | None:
    """Returns KerasHub's base class that preprocesses, if the model is one of those."""
    module = sys.modules.get(_PIPELINE_MODULE)
    if module and isinstance(model, module.PipelineModel):
        return module.PipelineModel
    return None


def forget_seen_words(layers: Iterable[Layer]) -> None:
    """Empties the caches in which KerasHub's byte-pair tokenizers keep each word they split."""
    module = sys.modules.get(_BYTE_PAIR_MODULE)
    if module is None:
        return
    for layer in layers:
        cache = getattr(layer, "cache", None)
        if not isinstance(cache, module.BytePairTokenizerCache):
            continue
        keys, _ = cache.id2value.export()
        cache.id2value.remove(keys)
        if layer.unsplittable_tokens:  # Only the cache keeps these from being split.
            cache.insert(layer.unsplittable_tokens, layer.unsplittable_tokens)


@contextlib.contextmanager
def batching_with_tf_data(model: Model) -> Iterator[None]:
    """Has KerasHub batch this model's arrays with tf.data, even if Grain is installed.

    The batches are the same, but only a tf.data pipeline can be resumed with its random draws.
    """
    module = sys.modules.get(_PIPELINE_MODULE)
    chooses_grain = getattr(module, _CHOOSES_GRAIN, None)
    if chooses_grain is None or not pipeline_class_of(model):
        yield
        return

    def only_for_others(dataset: object, preprocess_samples: Callable[..., object]) -> bool:
        is_ours = preprocess_samples == model.preprocess_samples
        return not is_ours and chooses_grain(dataset, preprocess_samples)

    with mock.patch.object(module, _CHOOSES_GRAIN, only_for_others):
        yield
