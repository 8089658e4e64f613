"""The text log, the one fold of its events into state, and the indexes that can be rebuilt."""
