"""Calls to the file system: durable writes, Linux-only calls, and what each file system can do."""
