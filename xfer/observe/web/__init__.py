"""The read-only web page and the metrics. Start at `service.py`, which imports the rest late."""
