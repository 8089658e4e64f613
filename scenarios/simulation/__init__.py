"""A whole network in one process: xfer's real code on a simulated clock, network and disks."""
