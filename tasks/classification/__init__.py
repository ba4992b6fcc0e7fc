"""Image classification. Importing this registers its gin names.

`ClassificationTask` (`task`) joins a data set from `tasks.datasets` to a function that makes a
model, such as `mlp` or `cnn` (`models`). A gin file binds both.
"""

from tasks import datasets
from tasks.classification.models import cnn, mlp
from tasks.classification.task import ClassificationTask

__all__ = ["ClassificationTask", "cnn", "datasets", "mlp"]
