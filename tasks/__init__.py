"""Models built on Epicycle's public API."""

import pkgutil

# Without this, a user's own tasks/ folder that has no __init__.py could not be imported.
__path__ = pkgutil.extend_path(__path__, __name__)
