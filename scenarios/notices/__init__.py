"""A scenario of a watch that ships only the files that notices list."""
