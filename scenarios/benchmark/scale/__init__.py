"""Check that cost stays in proportion to work: many files, long histories, many senders, idling."""
