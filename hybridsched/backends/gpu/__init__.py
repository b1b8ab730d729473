"""Programs on NVIDIA GPUs. Importing `cuda`, `transfers`, `programs` or `engine` imports CuPy."""
