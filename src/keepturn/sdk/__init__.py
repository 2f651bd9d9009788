"""The integration for Python programs: `wrap()` and the transports that it uses."""
