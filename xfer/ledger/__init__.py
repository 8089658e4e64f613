"""The text log, the fold of its events into the ledger, its pruning, and its indexes."""
