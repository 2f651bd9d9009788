"""The relay: a local HTTP server in front of a model endpoint, and the launchers of coding agents."""
