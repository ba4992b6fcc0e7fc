"""Runs what users of Orbit, Model Garden and DeepLab2 already have."""
