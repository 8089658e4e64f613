"""Pipeline sessions: a master process holds one transaction, and modules use it over a socket."""
