"""Encrypted connections with flow control and priority lanes, for opaque frames."""
