"""The settings form on the Plugins page."""
