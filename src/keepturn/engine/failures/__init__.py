"""The failure model, and the classification of errors and finished replies."""
