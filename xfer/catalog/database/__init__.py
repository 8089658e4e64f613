"""Series and their records in SQLite or PostgreSQL. Start at `transaction.py`."""
