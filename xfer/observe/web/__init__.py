"""The read-only web page and the metrics. `page.py` is the way in, and imports the rest late."""
