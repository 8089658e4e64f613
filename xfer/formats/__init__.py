"""The formats that xfer writes and reads: log events, packets, and providers' notices."""
