"""Merges a continuation into the partial output, or rejects it. A wrong merge is worse than a failure."""
