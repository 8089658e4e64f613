"""Time the installed command against other tools. docs/performance.md has the method."""
