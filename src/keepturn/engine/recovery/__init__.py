"""The state machine that decides between attempts, for DSH and the wire."""
