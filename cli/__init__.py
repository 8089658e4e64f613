"""The `xfer` command: one thin module for each subcommand, which imports the library late."""
