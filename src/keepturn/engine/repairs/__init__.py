"""Selects the repair for a request that the provider rejects because of its history or token limit."""
