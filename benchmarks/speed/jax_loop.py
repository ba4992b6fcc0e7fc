"""The MLP and the transformer by hand in JAX: one compiled `scan` over batches drawn beforehand."""

import functools
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.speed.models import CLASSES, HEADS, TOKENS, VOCABULARY, WIDTH

draws, adam = np.random.default_rng(0), optax.adam(1e-3)


def dense(rows, columns):
    return draws.normal(0, rows**-0.5, (rows, columns)).astype("f4"), np.zeros(columns, "f4")


def apply(layer, x):
    return x @ layer[0] + layer[1]


def normalised(layer, x):
    return jax.nn.standardize(x, epsilon=1e-3) * layer[0] + layer[1]


def mlp(weights, x):
    for layer in weights[:-1]:
        x = jax.nn.relu(apply(layer, x))
    return apply(weights[-1], x)


def transformer(weights, tokens):
    table, blocks, head = weights
    x = table[tokens]
    for *projections, merge, widen, narrow, first, second in blocks:
        heads = (apply(each, x).reshape(*tokens.shape, HEADS, -1) for each in projections)
        x = normalised(
            first, x + apply(merge, jax.nn.dot_product_attention(*heads).reshape(x.shape))
        )
        x = normalised(second, x + apply(narrow, jax.nn.relu(apply(widen, x))))
    return apply(head, x.mean(axis=1))


def block():
    norms = [(np.ones(WIDTH, "f4"), np.zeros(WIDTH, "f4"))] * 2
    attention = [dense(WIDTH, WIDTH) for _ in range(4)]
    return [*attention, dense(WIDTH, 2 * WIDTH), dense(2 * WIDTH, WIDTH), *norms]


name, batch_size = sys.argv[1], int(sys.argv[2])
labels = jnp.asarray(draws.integers(CLASSES, size=9_600))
if name == "mlp":
    model, features = mlp, jnp.asarray(draws.normal(size=(len(labels), 64)))
    weights = [dense(64, 128), dense(128, 128), dense(128, CLASSES)]
else:
    model, features = (
        transformer,
        jnp.asarray(draws.integers(VOCABULARY, size=(len(labels), TOKENS))),
    )
    weights = dense(VOCABULARY, WIDTH)[0], [block(), block()], dense(WIDTH, CLASSES)


def loss_and_accuracy(weights, rows):
    logits = model(weights, features[rows])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels[rows])
    return losses.mean(), (logits.argmax(-1) == labels[rows]).mean()


def step(state, rows):
    logs, gradients = jax.value_and_grad(loss_and_accuracy, has_aux=True)(state[0], rows)
    updates, slots = adam.update(gradients, state[1])
    return (optax.apply_updates(state[0], updates), slots), logs


@functools.cache
def compiled(steps):
    rows = jax.ShapeDtypeStruct((steps, batch_size), jnp.int32)
    return jax.jit(functools.partial(jax.lax.scan, step)).lower(state, rows).compile()


state = weights, adam.init(weights)
for line in sys.stdin:
    loop, began = compiled(int(line)), time.perf_counter()
    rows = draws.integers(len(labels), size=(int(line), batch_size), dtype=np.int32)
    state, _ = jax.block_until_ready(loop(state, rows))
    print(time.perf_counter() - began, flush=True)
