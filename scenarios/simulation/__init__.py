"""A whole network in one process: the shipped code on a simulated clock, network and disks."""
