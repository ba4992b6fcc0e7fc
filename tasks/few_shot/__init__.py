"""Few-shot classification. Importing this registers its gin names.

An *episode* has a few classes (its *ways*), a few labelled images of each (the *support*), and
images to classify (the *queries*). `FewShotTask` (`task`) scores an embedding (`embeddings`) on
episodes of classes that training never saw, by the rules in `heads`. Its two subclasses differ in
how they train that embedding: `FewShotBaseline` as an ordinary classifier, and
`PrototypicalNetwork` on episodes. `FewShotSetup` holds the settings that they share.
"""

from tasks.few_shot.baseline import FewShotBaseline
from tasks.few_shot.embeddings import conv_embedding, raw_pixels
from tasks.few_shot.prototypical import PrototypicalNetwork
from tasks.few_shot.task import FewShotSetup

__all__ = ["FewShotBaseline", "FewShotSetup", "PrototypicalNetwork", "conv_embedding", "raw_pixels"]
