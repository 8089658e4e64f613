"""SQLite indexes of the log. Each answers one kind of question without reading the log again."""
