"""Times the installed command beside its peers. docs/performance.md has the method."""
