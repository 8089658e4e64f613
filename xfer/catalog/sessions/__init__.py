"""Pipeline sessions: one master holds a transaction, and its modules call it over a socket."""
