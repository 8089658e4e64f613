"""Small parts that every other package uses: errors, units, actions, timers and the runner."""
