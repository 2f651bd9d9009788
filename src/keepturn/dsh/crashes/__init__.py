"""Detection of interrupted turns in DSH session logs."""
