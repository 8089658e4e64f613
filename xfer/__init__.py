"""Moves files between nodes, and deletes nothing until its sinks hold it."""
