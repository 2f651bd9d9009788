"""Detectors for faults that appear in a stream while it is being read."""
