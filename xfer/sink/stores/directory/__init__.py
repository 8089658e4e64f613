"""An inbox that is a directory: write files under `.xfer/`, then rename them into place."""
