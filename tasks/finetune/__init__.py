"""Fine-tunes a pretrained model to classify texts or images. Importing this registers its names.

`Pretrained` (`pretrained`) finds a model by its name and loads it through KerasHub, which is
imported only then. `Finetune` (`task`) has what the two Tasks share: the loss, the metric and the
predictions.

- `FinetuneText` (`text`) reads a `Table` of `tasks.tabular`, and encodes it with a `tokenizer`.
- `FinetuneImages` (`images`) reads the `ImageSplits` (`image_splits`) of a folder, and applies an
  `Augmentation` (`augmentation`) in training. Its model begins with the backbone's own `scaling`.
- `settings` checks the values that gin gives them.
"""

from tasks.finetune.augmentation import Augmentation
from tasks.finetune.images import FinetuneImages
from tasks.finetune.pretrained import Pretrained
from tasks.finetune.text import FinetuneText

__all__ = ["Augmentation", "FinetuneImages", "FinetuneText", "Pretrained"]
