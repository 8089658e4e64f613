"""Checks that cost follows the work: many files, a long history, many senders, and rest."""
