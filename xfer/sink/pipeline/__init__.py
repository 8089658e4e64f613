"""What a delivered file passes before it is ready. `ledger/stages.py` holds their status."""
