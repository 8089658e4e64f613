"""`send --to ssh://`: start a receiver through ssh that lasts for one send."""
