"""Series of records: what an archive's files are. docs/catalog.md describes the API."""
