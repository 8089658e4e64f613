"""Small parts that every other package uses: errors, units, actions and the runner."""
