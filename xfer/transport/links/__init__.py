"""The kinds of link. Begin at `link.py`, which lists them and says how to add one."""
