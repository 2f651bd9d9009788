"""Retry rules, backoff, circuit breaking and rate limiting."""
