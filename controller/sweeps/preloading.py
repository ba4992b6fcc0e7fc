"""Does the slow imports, in the server from which a sweep in a bucket forks its trials."""

from controller.config import imports

# Whether TensorFlow's own logs show is settled by the environment, which the sweep has set.
imports.import_tensorflow(show_logs=False)
imports.import_shared()
