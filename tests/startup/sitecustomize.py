"""Run at the start of each of the several hundred interpreters that the tests start."""

import atexit
import gc

# Collecting takes a tenth of the time of importing Dask or compiling with Numba, and as much
# again at the exit.
gc.set_threshold(50_000)
atexit.register(gc.freeze)
