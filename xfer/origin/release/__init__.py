"""Decide when an original may be freed, and then delete or move it."""
