"""Watches: find what has settled, and order each version once."""
