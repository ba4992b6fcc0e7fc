"""A transformer that predicts the next byte of a text. Importing this registers its gin names."""

from tasks.language_model.model import Transformer
from tasks.language_model.samples import TextSamples
from tasks.language_model.task import LanguageModelTask

__all__ = ["LanguageModelTask", "TextSamples", "Transformer"]
