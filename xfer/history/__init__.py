"""Questions about the past, answered from the text logs alone."""
