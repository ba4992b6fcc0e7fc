"""Few-shot classification. Importing this registers its gin names."""

from tasks.few_shot.baseline import FewShotBaseline
from tasks.few_shot.embeddings import conv_embedding, raw_pixels
from tasks.few_shot.prototypical import PrototypicalNetwork
from tasks.few_shot.task import FewShotSetup

__all__ = ["FewShotBaseline", "FewShotSetup", "PrototypicalNetwork", "conv_embedding", "raw_pixels"]
