"""A node's settings and home directory: `xfer.toml`, keys, remembered peers and invitations."""
