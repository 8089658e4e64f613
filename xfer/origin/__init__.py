"""The origin's side: find originals, pack them into shipments, and free them once released."""
