"""A file's history, from the log's text. The way in is `trace.py`.

`gather` finds its `episodes`. `sentences` and `waits` put them into the words of a `story`.
"""
