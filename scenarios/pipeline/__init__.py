"""A pipeline of four modules, from its first rollback to reading back from the archive."""
