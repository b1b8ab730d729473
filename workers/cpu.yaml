# How Cluster and `hybridsched worker` start CPU workers. See docs/cluster.md.
format_version: 1
cores_per_worker: 8  # the cores that GPU workers leave are shared out in groups of at most this
tasks_at_once: 1     # a worker's cores are divided among its running tasks
memory_share: 0.8    # of the available host memory, for all CPU workers together
pin_to_node: true    # with several NUMA nodes, workers are spread over them and each keeps to its own
environment:
  OPENBLAS_THREAD_TIMEOUT: 21  # idle BLAS threads sleep after 2^21 cycles, not 2^28, and free their cores
