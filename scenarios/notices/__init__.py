"""The story of a watch that ships only what notices list."""
