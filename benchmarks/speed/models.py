"""The models that are raced. Each takes a Keras library, and gives logits for ten classes."""

CLASSES = 10
TOKENS, VOCABULARY, WIDTH, HEADS = 32, 1000, 64, 4
TABLES, TABLE_ROWS = 8, 10_000


def small_mlp(k):
    return _stack(k, (28, 28, 1), k.layers.Flatten(), k.layers.Dense(128, "relu"))


def mlp(k):
    return _stack(k, (64,), k.layers.Dense(128, "relu"), k.layers.Dense(128, "relu"))


def residual(k, blocks=20):
    features = k.Input((64,))
    x = k.layers.Dense(32)(features)
    for _ in range(blocks):
        x = x + k.layers.Dense(32)(k.layers.Dense(32, "relu")(k.layers.LayerNormalization()(x)))
    return k.Model(features, k.layers.Dense(CLASSES)(x))


def cnn(k, shape=(28, 28, 1), filters=(32, 64), width=128):
    stem = []
    for count in filters:
        stem += [k.layers.Conv2D(count, 3, activation="relu"), k.layers.MaxPooling2D()]
    return _stack(k, shape, *stem, k.layers.Flatten(), k.layers.Dense(width, "relu"))


def small_cnn(k):
    return cnn(k, (24, 24, 3), (8, 16), 32)


def transformer(k):
    tokens = k.Input((TOKENS,), dtype="int32")
    x = k.layers.Embedding(VOCABULARY, WIDTH)(tokens)
    for _ in range(2):
        x = k.layers.LayerNormalization()(
            x + k.layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(x, x)
        )
        x = k.layers.LayerNormalization()(
            x + k.layers.Dense(WIDTH)(k.layers.Dense(2 * WIDTH, "relu")(x))
        )
    return k.Model(tokens, k.layers.Dense(CLASSES)(k.layers.GlobalAveragePooling1D()(x)))


def tables(k):
    ids = k.Input((TABLES,), dtype="int32")
    rows = [k.layers.Embedding(TABLE_ROWS, 16)(ids[:, column]) for column in range(TABLES)]
    x = k.layers.Dense(64, "relu")(k.layers.Concatenate()(rows))
    return k.Model(ids, k.layers.Dense(CLASSES)(x))


def gru(k):
    return _stack(k, (TOKENS, 16), k.layers.GRU(64))


def text_lstm(k):
    layers = k.layers.Embedding(VOCABULARY, 32), k.layers.LSTM(32), k.layers.Dropout(0.1)
    return _stack(k, (TOKENS,), *layers, dtype="int32")


def _stack(k, shape, *layers, dtype="float32"):
    return k.Sequential([k.Input(shape, dtype=dtype), *layers, k.layers.Dense(CLASSES)])
