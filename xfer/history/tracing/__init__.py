"""A file's history, from the log's text. The way in is `trace.py`."""
