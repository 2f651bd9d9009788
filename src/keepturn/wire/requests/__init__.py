"""Parses the client's request, and rewrites its body for each attempt."""
