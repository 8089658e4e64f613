"""The sink's side: verify and stage what arrives, publish it, and give receipts."""
