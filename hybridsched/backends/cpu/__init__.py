"""Programs on CPU cores."""
