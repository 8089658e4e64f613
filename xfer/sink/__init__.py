"""The sink's side: verify what arrives, deliver it into an inbox, and give receipts.

Start at `sink.py`. `receipts.py` makes every receipt, and says where it is signed.
"""
