"""Read, follow and search the log's text."""
