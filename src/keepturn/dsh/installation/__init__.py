"""Installation of the plugin into a DSH profile, and diagnostics for `keepturn doctor`."""
