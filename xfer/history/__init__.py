"""What operators ask: `tracing/` and `following` read the text log, `findings` a `status`."""
