"""The records' files: storage units, made, archived, freed and fetched back. See `site.py`."""
