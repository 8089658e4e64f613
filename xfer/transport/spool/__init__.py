"""Queues of packets, one for each sink, kept in directories or in memory."""
