"""Carry packets between nodes: the spool, routing, relaying and the links."""
