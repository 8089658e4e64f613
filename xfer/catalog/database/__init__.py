"""Series and their records in SQLite or PostgreSQL. `transaction.py` is the way in."""
