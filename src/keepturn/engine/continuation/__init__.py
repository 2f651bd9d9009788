"""Selects a continuation strategy, and builds the prompt that requests the remainder."""
