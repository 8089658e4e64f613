"""An inbox that is a directory: stage files under `.xfer/`, then rename them into place."""
