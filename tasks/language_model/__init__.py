"""A transformer that predicts the next byte of a text. Importing this registers its gin names.

`text` reads a file as tokens, and cuts them into windows. `LanguageModelTask` (`task`) trains the
`Transformer` (`model`) on those, and reports perplexity. `TextSamples` (`samples`) is a Hook that
shows what the model writes after each evaluation.
"""

from tasks.language_model.model import Transformer
from tasks.language_model.samples import TextSamples
from tasks.language_model.task import LanguageModelTask

__all__ = ["LanguageModelTask", "TextSamples", "Transformer"]
