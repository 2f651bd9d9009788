"""The output that a model has produced so far, and its validation."""
