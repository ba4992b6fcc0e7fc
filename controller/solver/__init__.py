"""Optimizers, learning rate schedules and loss weighting."""
