"""Orbit trainers and evaluators, and all that depends on which Keras a model uses."""
