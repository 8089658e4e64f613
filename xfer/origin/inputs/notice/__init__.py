"""Watches that ship only what notices list."""
