"""Real nodes under load, with kills, partitions and full disks, and a check of every byte."""
