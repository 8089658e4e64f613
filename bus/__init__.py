"""A reliable broadcast of signed text events over encrypted links. It knows nothing of files."""
