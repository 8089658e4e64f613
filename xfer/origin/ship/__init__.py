"""Pack originals into shipments, and send packets again until each sink gives its receipt."""
