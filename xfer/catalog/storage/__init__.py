"""Storage units, which hold the records' files. Start at `local_catalog.py`."""
