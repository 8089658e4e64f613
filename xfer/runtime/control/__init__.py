"""The control socket, on which commands and programs hand requests to a running node."""
