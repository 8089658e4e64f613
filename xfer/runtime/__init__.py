"""Run a node: build its cores, and give them threads, sockets, a clock and commands' tasks."""
