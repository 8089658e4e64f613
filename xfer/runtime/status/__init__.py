"""How a node stands: measure it, report it to monitors, and get it for a command."""
