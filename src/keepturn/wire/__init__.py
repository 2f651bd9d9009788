"""Model protocols, without I/O. Start reading at `exchange/base.py`."""
