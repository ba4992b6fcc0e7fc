"""Image classification. Importing this registers its gin names."""

from tasks import datasets
from tasks.classification.models import cnn, mlp
from tasks.classification.task import ClassificationTask

__all__ = ["ClassificationTask", "cnn", "datasets", "mlp"]
