"""Long-lived tasks that work together and talk to each other directly."""
