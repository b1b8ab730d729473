"""A snapshot in, routes out. No I/O."""
