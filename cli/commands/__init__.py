"""One module for each subcommand. Each imports the library late, so that `--help` stays quick."""
