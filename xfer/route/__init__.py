"""Which packet takes which link."""
