"""The socket in a home on which commands and programs hand requests to its running node."""
