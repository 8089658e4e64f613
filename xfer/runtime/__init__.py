"""The threads, sockets and clock. They perform the cores' actions and report the results."""
