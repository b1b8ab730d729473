"""For tests of other processes."""

import time


def until(condition, seconds=30):
    """Asking takes the cores from what is awaited, so the pauses grow."""
    start = time.monotonic()
    while not condition():
        waited_s = time.monotonic() - start
        assert waited_s < seconds
        time.sleep(min(0.02 + waited_s / 10, 0.15))
