"""Scores gin/language_model.gin beside a trigram model of the same bytes."""

import tempfile
import time

import numpy as np
from common import launch, rows

from tasks.language_model import text

SIZE = text.VOCABULARY_SIZE


def trigrams(tokens):
    padded = np.concatenate([[text.START] * 2, tokens]).astype(np.int64)
    return padded[:-2], padded[1:-1], padded[2:]


def discounted(counts, fallback, discount):
    totals, kinds = counts.sum(-1, keepdims=True), (counts > 0).sum(-1, keepdims=True)
    mixed = (np.maximum(counts - discount, 0) + discount * kinds * fallback) / np.maximum(totals, 1)
    return np.where(totals > 0, mixed, fallback)


def kneser_ney(tokens, discount):
    """Interpolated, as a table of probabilities by the two bytes before."""
    counts = np.zeros([SIZE] * 3, np.float32)
    np.add.at(counts, trigrams(tokens), 1)
    pairs = (counts > 0).sum(0)
    singles = discounted((pairs > 0).sum(0), 1 / SIZE, discount)
    return discounted(counts, discounted(pairs, singles, discount), discount)


def perplexity(table, tokens):
    return float(np.exp(-np.log(table[trigrams(tokens)]).mean()))


with tempfile.TemporaryDirectory() as folder:
    began = time.monotonic()
    launch("language_model.gin", folder)
    secs, ours = time.monotonic() - began, rows(folder, "test")[-1]["metrics"]["perplexity"]
train, validation, test = (text.part_of(text.read(None), split) for split in text.SPLITS)
tables = (kneser_ney(train, discount) for discount in (0.3, 0.5, 0.7, 0.8, 0.9, 0.99))
theirs = perplexity(min(tables, key=lambda table: perplexity(table, validation)), test)
print(f"On {len(test):,} held-out bytes, after {len(train):,}: the transformer has perplexity")
print(f"{ours:.2f} in {secs:.0f} s, and the trigram model {theirs:.2f}.")
