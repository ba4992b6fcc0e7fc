"""The MLP and the transformer under Lightning's Trainer, from batches drawn beforehand."""

import logging
import sys
import time
import warnings

import lightning
import torch
from torch import nn

from benchmarks.speed.models import CLASSES, HEADS, TOKENS, VOCABULARY, WIDTH


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = (
            nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, dropout=0, batch_first=True)
            for _ in range(2)
        )
        self.body = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks)
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens):
        return self.head(self.body(tokens).mean(dim=1))


class Classifier(lightning.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def training_step(self, batch, _):
        logits, labels = self.network(batch[0]), batch[1]
        self.right += (logits.argmax(-1) == labels).sum()
        return nn.functional.cross_entropy(logits, labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3, fused=True)

    def on_train_start(self):
        self.right, self.began = 0, time.perf_counter()

    def on_train_end(self):
        print(time.perf_counter() - self.began, flush=True)


logging.disable(logging.INFO)
warnings.simplefilter("ignore")  # Advice on data loaders, of which there are none.
name, batch_size = sys.argv[1], int(sys.argv[2])
if name == "mlp":
    hidden = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
    model = Classifier(nn.Sequential(*hidden, nn.Linear(128, CLASSES)))
else:
    model = Classifier(Transformer())
for line in sys.stdin:
    size = int(line), batch_size
    features = (
        torch.randn(*size, 64) if name == "mlp" else torch.randint(VOCABULARY, (*size, TOKENS))
    )
    batches = zip(features, torch.randint(CLASSES, size), strict=True)
    lightning.Trainer(max_epochs=1, barebones=True).fit(model, batches)
