"""Recovery of the model requests in a DSH turn."""
