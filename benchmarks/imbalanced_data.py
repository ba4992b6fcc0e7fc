"""Fashion-MNIST with 6,000 training images of the first class, down to 60 of the last."""

import gin
import numpy as np

from tasks.datasets import FashionMnist


@gin.configurable
class ImbalancedFashionMnist(FashionMnist):
    def read(self, split, *, with_training_ids):
        source = super().read(split, with_training_ids=with_training_ids)
        if split == "test":
            return source
        sizes = enumerate(np.geomspace(6000, 60, 10).astype(int))
        kept = [np.flatnonzero(source.labels == label)[:size] for label, size in sizes]
        return source.subset(np.concatenate(kept))
