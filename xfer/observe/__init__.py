"""What operators ask of a node: its status, a file's trace, the log, the metrics and the page."""
