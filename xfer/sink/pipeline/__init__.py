"""Runs the stages, the user's processing steps, that a delivered file passes to become ready.

`ledger/indexes/stage_statuses.py` holds each file's status.
"""
