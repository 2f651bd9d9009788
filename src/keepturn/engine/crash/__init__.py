"""Crash recovery: whether to resume an interrupted turn automatically, and the prompt that resumes it.

Tool calls are never replayed. The log cannot show whether a call without a result had its side effect,
so the prompt instructs the model to check the external state first.
"""
