"""Format the commands' results as text, CSV or JSON."""
