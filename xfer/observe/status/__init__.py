"""The status snapshot: how it is collected, and what it finds wrong."""
