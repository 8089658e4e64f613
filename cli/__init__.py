"""The `xfer` command: one thin module for each subcommand, which imports the library late."""

import gc

gc.set_threshold(50_000)  # Or it runs all through the imports, and finds nothing.
