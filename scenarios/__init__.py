"""Runnable examples, the simulation and the benchmark. They talk only to loopback."""
