"""Plans and runs the tasks of a workload that brings its own kernels."""
