"""Parses the replies of a request's attempts, and assembles the one reply that the client receives."""
