"""Tell a file's history from the log's text. The entry point is `trace.stories`.

`history_search` builds a `FileHistory`. `sentences` and `wait_reasons` turn that into a `Story`.
"""
