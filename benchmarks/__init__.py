"""Measures speed, memory and safety. None of this is a test, or part of the package."""
