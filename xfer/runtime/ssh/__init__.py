"""`send --to ssh://`: a receiver that lasts for one send, started through ssh."""
