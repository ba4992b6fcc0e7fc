"""Example Tasks, built only on Epicycle's public API. Copy one to begin your own.

- `classification` is the smallest: an image classifier.
- `tabular` predicts a column of a CSV file.
- `finetune` adapts a pretrained model of KerasHub's to a table of texts or a folder of images.
- `language_model` predicts the next byte of a text, with weighted losses and a Hook.
- `few_shot` trains on episodes, and has a validation step of its own.
- `panoptic` segments images and video, with several losses.
- `datasets` holds the labelled images that `classification`, `few_shot` and `finetune` share.
"""

import pkgutil

# Without this, a user's own tasks/ folder that has no __init__.py could not be imported.
__path__ = pkgutil.extend_path(__path__, __name__)
