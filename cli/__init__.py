"""The `xfer` command. `main.py` is its entry point, and `commands/` has the subcommands."""

import gc

# By default the cycle collector runs many times during the imports, and finds nothing.
gc.set_threshold(50_000)
