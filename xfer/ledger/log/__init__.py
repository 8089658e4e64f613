"""The log's text files on disk, and the checks that find damage in them."""
