"""All recovery decisions. No I/O: callers pass in the current time and the random source."""
