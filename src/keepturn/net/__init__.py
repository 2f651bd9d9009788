"""Network utilities that the SDK transports and the relay share."""
