"""Runs a Task: its model, step, trainer, evaluator, state and inputs."""
