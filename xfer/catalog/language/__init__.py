"""Parse what users write: definitions, values, times and record sets. No database is used here."""
