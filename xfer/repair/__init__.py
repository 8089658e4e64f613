"""What comes after a receipt: restored sinks, audits, repairs, and fetching files back."""
