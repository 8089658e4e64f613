"""The kinds of place in which a sink keeps what it receives."""
