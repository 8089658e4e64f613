"""The packet: an uncompressed jar whose signed manifest describes every entry."""
