"""Decisions as plain values, free of files and of TensorFlow."""
