"""What can be done with an experiment other than training it."""
