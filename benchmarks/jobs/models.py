"""The models of real size, each with made-up data of its shape."""

import dataclasses
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

CLASSES = 10
VOCABULARY = 8_000
TOKENS = 64
TABLES = 12
TABLE_ROWS = 50_000

Examples = tuple[np.ndarray, np.ndarray]


def images(rng: np.random.Generator, count: int) -> Examples:
    return rng.random((count, 64, 64, 3), np.float32), rng.integers(CLASSES, size=count)


def images_with_masks(rng: np.random.Generator, count: int) -> Examples:
    return images(rng, count)[0], rng.integers(CLASSES, size=(count, 64, 64))


def texts(rng: np.random.Generator, count: int) -> Examples:
    tokens = rng.integers(VOCABULARY, size=(count, TOKENS), dtype=np.int32)
    return tokens, rng.integers(CLASSES, size=count)


def texts_with_next_tokens(rng: np.random.Generator, count: int) -> Examples:
    tokens, _ = texts(rng, count)
    return tokens, np.roll(tokens, -1, axis=1)


def signals(rng: np.random.Generator, count: int) -> Examples:
    return rng.random((count, 512, 8), np.float32), rng.integers(CLASSES, size=count)


def clicks(rng: np.random.Generator, count: int) -> Examples:
    ids = rng.integers(TABLE_ROWS, size=(count, TABLES), dtype=np.int32)
    return ids, rng.integers(CLASSES, size=count)


def application(name: str) -> Callable[[ModuleType], Any]:
    """Returns what builds one of Keras's image classifiers, with random weights."""

    def build(keras: ModuleType) -> Any:
        return getattr(keras.applications, name)(
            weights=None, input_shape=(64, 64, 3), classes=CLASSES, classifier_activation=None
        )

    return build


def _transformer(keras: ModuleType, x: Any, *, is_causal: bool) -> Any:
    layers = keras.layers
    width = x.shape[-1]
    for _ in range(4):
        attention = layers.MultiHeadAttention(4, width // 4)(x, x, use_causal_mask=is_causal)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attention))
        hidden = layers.Dense(4 * width, "gelu")(x)
        x = layers.LayerNormalization()(x + layers.Dense(width)(hidden))
    return x


def encoder(keras: ModuleType) -> Any:
    tokens = keras.Input((TOKENS,), dtype="int32")
    x = _transformer(keras, keras.layers.Embedding(VOCABULARY, 256)(tokens), is_causal=False)
    pooled = keras.layers.GlobalAveragePooling1D()(x)
    return keras.Model(tokens, keras.layers.Dense(CLASSES)(pooled))


def decoder(keras: ModuleType) -> Any:
    tokens = keras.Input((TOKENS,), dtype="int32")
    x = _transformer(keras, keras.layers.Embedding(VOCABULARY, 192)(tokens), is_causal=True)
    return keras.Model(tokens, keras.layers.Dense(VOCABULARY)(x))


def unet(keras: ModuleType) -> Any:
    layers = keras.layers

    def convolve_twice(x: Any, filters: int) -> Any:
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        return x

    x = image = keras.Input((64, 64, 3))
    skips = []
    for filters in (16, 32, 64):
        skips.append(convolve_twice(x, filters))
        x = layers.MaxPooling2D()(skips[-1])
    x = convolve_twice(x, 128)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = convolve_twice(layers.Concatenate()([x, skip]), skip.shape[-1])
    return keras.Model(image, layers.Conv2D(CLASSES, 1)(x))


def bidirectional_lstm(keras: ModuleType) -> Any:
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((TOKENS,), dtype="int32"),
            layers.Embedding(VOCABULARY, 128),
            layers.Bidirectional(layers.LSTM(128, return_sequences=True)),
            layers.Bidirectional(layers.LSTM(64)),
            layers.Dense(CLASSES),
        ]
    )


def temporal_convolutions(keras: ModuleType) -> Any:
    layers = keras.layers
    signal = keras.Input((512, 8))
    x = layers.Conv1D(64, 1)(signal)
    for depth in range(8):
        y = layers.Conv1D(64, 3, padding="causal", dilation_rate=2 ** (depth % 4))(x)
        x = x + layers.ReLU()(layers.BatchNormalization()(y))
    return keras.Model(signal, layers.Dense(CLASSES)(layers.GlobalAveragePooling1D()(x)))


def recommender(keras: ModuleType) -> Any:
    layers = keras.layers
    ids = keras.Input((TABLES,), dtype="int32")
    rows = [layers.Embedding(TABLE_ROWS, 16)(ids[:, column]) for column in range(TABLES)]
    x = layers.Concatenate()(rows)
    for width in (1024, 512, 256):
        x = layers.Dense(width, "relu")(x)
    return keras.Model(ids, layers.Dense(CLASSES)(x))


@dataclasses.dataclass(frozen=True)
class Job:
    """A model, its data and its optimizer. Validation has a quarter as many examples."""

    title: str
    build: Callable[[ModuleType], Any]
    make_examples: Callable[[np.random.Generator, int], Examples]
    batch_size: int = 16
    steps_per_epoch: int = 8
    optimizer: str = "adam"
    library: str = "keras"

    @property
    def keras(self) -> ModuleType:
        return importlib.import_module(self.library)

    def data(self) -> dict[str, Examples]:
        rng = np.random.default_rng(0)
        count = self.batch_size * self.steps_per_epoch
        return {
            "train": self.make_examples(rng, count),
            "validation": self.make_examples(rng, count // 4),
        }

    def new_optimizer(self) -> Any:
        if self.optimizer == "sgd":
            return self.keras.optimizers.SGD(1e-2, momentum=0.9)
        return self.keras.optimizers.get(self.optimizer)


JOBS = {
    "mobilenet": Job("MobileNetV2", application("MobileNetV2"), images),
    "efficientnet": Job("EfficientNetB0", application("EfficientNetB0"), images),
    "resnet": Job("ResNet50, SGD", application("ResNet50"), images, optimizer="sgd"),
    "encoder": Job("Four-layer encoder", encoder, texts),
    "decoder": Job("Language model, AdamW", decoder, texts_with_next_tokens, optimizer="adamw"),
    "unet": Job("U-Net", unet, images_with_masks),
    "lstm": Job("Two bidirectional LSTMs", bidirectional_lstm, texts, batch_size=32),
    "tcn": Job("Dilated 1-D convolutions", temporal_convolutions, signals, optimizer="rmsprop"),
    "recommender": Job("Recommender", recommender, clicks, batch_size=512, steps_per_epoch=24),
    "tf_keras": Job("MobileNet, tf_keras", application("MobileNet"), images, library="tf_keras"),
}
