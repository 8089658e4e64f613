"""What users write: definitions, values, times and record sets. No database, and no files."""
