"""What a device can do, and how long work will take on it."""
